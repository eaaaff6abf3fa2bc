{{- if (.Values.networkPolicy).enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "fleetcap.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "fleetcap.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}, {port: http}]
      from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ include "fleetcap.namespaces" . }}}
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
