{{- define "fleetcap.selector" -}}
app.kubernetes.io/name: fleetcap
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "fleetcap.labels" -}}
{{ include "fleetcap.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
