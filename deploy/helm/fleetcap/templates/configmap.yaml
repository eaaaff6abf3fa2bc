apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-files
  labels: {{- include "fleetcap.labels" . | nindent 4 }}
data: {{- include "fleetcap.files" . | trim | nindent 2 }}
