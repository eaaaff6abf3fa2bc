{{- define "fleetcap.selector" -}}
app.kubernetes.io/name: fleetcap
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "fleetcap.labels" -}}
{{ include "fleetcap.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* `helm upgrade --reuse-values` leaves out every value that chart 0.1.0 lacked, so templates must do without those. */}}

{{- define "fleetcap.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
{{- with .Values.image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "fleetcap.pod" -}}
enableServiceLinks: false
imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 2 }}
nodeSelector: {{- toYaml .Values.nodeSelector | nindent 2 }}
tolerations: {{- toYaml .Values.tolerations | nindent 2 }}
priorityClassName: {{ .Values.priorityClassName | default "" | quote }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "fleetcap.host" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "fleetcap.audience" -}}
{{ .Values.audience | default "fleetcap" }}
{{- end }}

{{/* With these two, a `fleetcap` command in one of the release's own pods needs no flags. */}}
{{- define "fleetcap.clientVariables" -}}
{{- if .Values.tlsSecret }}
- {name: FLEETCAP_TLS_CA, value: /secrets/client/ca.crt}
- {name: FLEETCAP_TLS_SERVER_NAME, value: {{ include "fleetcap.host" . | quote }}}
{{- end }}
{{- if .Values.callersSecret }}
- {name: FLEETCAP_TOKEN_FILE, value: /secrets/client/token}
{{- end }}
{{- end }}

{{- define "fleetcap.clientVolume" -}}
- name: client
  projected:
    sources:
      - serviceAccountToken: {audience: {{ include "fleetcap.audience" . | quote }}, path: token}
      {{- with .Values.tlsSecret }}
      - secret: {name: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}], optional: {{ $.mayLackCA | default false }}}
      {{- end }}
{{- end }}

{{- define "fleetcap.files" -}}
{{- $own := list "" "-hook" "-jobs" }}
{{- $accounts := list }}
{{- range $own }}
{{- $accounts = append $accounts (printf "%s/%s%s" $.Release.Namespace $.Release.Name .) }}
{{- end }}
{{- $chart := dict "name" "helm-chart" "role" "admin" "service_accounts" $accounts -}}
callers.yaml: | {{- dict "callers" (append (.Values.callers | default list) $chart) | toYaml | nindent 2 }}
limits.yaml: | {{- dict "limits" (.Values.limits | default list) | toYaml | nindent 2 }}
{{- end }}

{{/* The release's own and the callers', as a JSON list. */}}
{{- define "fleetcap.namespaces" -}}
{{- $all := list .Release.Namespace }}
{{- range .Values.callers }}
{{- range .service_accounts | default .serviceAccounts }}
{{- $all = append $all (splitList "/" . | first) }}
{{- end }}
{{- end }}
{{- $all | uniq | sortAlpha | toJson }}
{{- end }}

{{/*
`apart`, `anywhere`, or `kept`. Chart 0.1.0 only spread the pods, so two may have their volumes on one machine. Such a
release keeps that placement.
*/}}
{{- define "fleetcap.placement" -}}
{{- $before := lookup "apps/v1" "StatefulSet" .Release.Namespace .Release.Name }}
{{- if ne .Values.spreadAcrossMachines "DoNotSchedule" -}}
anywhere
{{- else if and $before (eq "kept" (dig "metadata" "annotations" "fleetcap/placement" "kept" $before)) -}}
kept
{{- else -}}
apart
{{- end }}
{{- end }}
