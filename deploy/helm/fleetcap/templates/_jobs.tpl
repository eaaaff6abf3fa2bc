{{/* The nodes' Services must not select a job's pod. */}}
{{- define "fleetcap.jobLabels" -}}
app.kubernetes.io/name: fleetcap-jobs
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* A Job cannot be changed, so for `kubectl apply` its name changes with the values. */}}
{{- define "fleetcap.jobName" -}}
{{- $root := first . }}
{{- $version := list $root.Values $root.Chart.Version $root.Chart.AppVersion | toJson | sha256sum | trunc 6 }}
{{- $root.Release.Name | trunc 45 | trimSuffix "-" }}-{{ last . }}-{{ $version }}
{{- end }}

{{/* It takes the root and its service account's suffix, and ends inside `spec`. */}}
{{- define "fleetcap.jobPod" -}}
{{- $root := first . -}}
metadata:
  labels: {{- include "fleetcap.jobLabels" $root | nindent 4 }}
spec:
  {{- include "fleetcap.pod" $root | nindent 2 }}
  serviceAccountName: {{ $root.Release.Name }}-{{ last . }}
  restartPolicy: Never
{{- end }}

{{- define "fleetcap.jobContainer" -}}
{{ include "fleetcap.image" . }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  - {name: FLEETCAP_SERVER, value: "{{ include "fleetcap.host" . }}:7400"}
  {{- include "fleetcap.clientVariables" . | trim | nindent 2 }}
resources:
  requests: {cpu: 10m, memory: 32Mi}
  limits: {memory: 512Mi}
{{- end }}

{{- define "fleetcap.secretFlags" -}}
{{- with .Values.tlsSecret }}
- {{ printf "--tls-secret=%s" . | quote }}
{{- end }}
{{- if .Values.generateSecrets }}
- --generate
{{- end }}
{{- end }}

{{- define "fleetcap.refreshContainer" -}}
- name: refresh
  {{- include "fleetcap.jobContainer" . | nindent 2 }}
  args:
    - chart
    - refresh
    - {{ .Release.Name | quote }}
    {{- include "fleetcap.secretFlags" . | trim | nindent 4 }}
    {{- range include "fleetcap.namespaces" . | fromJsonArray }}
    - --ca-namespace={{ . }}
    {{- end }}
{{- end }}

{{/* The jobs write by server-side apply, for which `create` can be allowed for single names. */}}
{{- define "fleetcap.certificateRules" -}}
{{- if and .Values.tlsSecret .Values.generateSecrets }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ quote .Values.tlsSecret }}, {{ .Release.Name }}-ca]
  verbs: [get, create, patch]
{{- else if .Values.tlsSecret }}
- {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote .Values.tlsSecret }}], verbs: [get]}
{{- end }}
{{- end }}

{{- define "fleetcap.podNames" -}}
[{{ range until 5 }}{{ if . }}, {{ end }}{{ $.Release.Name }}-{{ . }}{{ end }}]
{{- end }}

{{- define "fleetcap.memberRules" -}}
- {apiGroups: [apps], resources: [statefulsets], resourceNames: [{{ quote .Release.Name }}], verbs: [get]}
- {apiGroups: [""], resources: [pods], resourceNames: {{ include "fleetcap.podNames" . }}, verbs: [get]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ .Release.Name }}-cluster], verbs: [get, create, patch]}
{{- end }}
