{{- $monitoring := .Values.monitoring | default dict }}
{{- $labels := merge (include "fleetcap.labels" . | fromYaml) ($monitoring.labels | default dict) | toYaml }}
{{- if $monitoring.podMonitors }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "fleetcap.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      {{- with .Values.tlsSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ include "fleetcap.host" $ }}
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
      {{- end }}
      {{- with .Values.callersSecret }}
      authorization:
        credentials: {name: {{ quote . }}, key: {{ $monitoring.tokenKey | default "viewer.token" | quote }}}
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-agents
  labels: {{- $labels | nindent 4 }}
spec:
  namespaceSelector:
    matchNames: {{ include "fleetcap.namespaces" . }}
  selector: {}
  podMetricsEndpoints:
    - port: fleetcap
{{- end }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{- $labels | nindent 4 }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
