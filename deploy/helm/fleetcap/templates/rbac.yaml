{{- $jobs := printf "%s-jobs" .Release.Name }}
{{- range list .Release.Name $jobs }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ . }}
  labels: {{- include "fleetcap.labels" $ | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ . }}
  labels: {{- include "fleetcap.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ . }}}
subjects: [{kind: ServiceAccount, name: {{ . }}, namespace: {{ quote $.Release.Namespace }}}]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "fleetcap.labels" . | nindent 4 }}
rules: {{- include "fleetcap.memberRules" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $jobs }}
  labels: {{- include "fleetcap.labels" . | nindent 4 }}
rules:
  # A new annotation on a pod has the kubelet bring its volumes up to date.
  - {apiGroups: [""], resources: [pods], resourceNames: {{ include "fleetcap.podNames" . }}, verbs: [patch]}
  {{- include "fleetcap.certificateRules" . | trim | nindent 2 }}
{{- if .Values.tlsSecret }}
{{- $name := printf "%s-%s-ca" .Release.Namespace .Release.Name }}
{{- range include "fleetcap.namespaces" . | fromJsonArray }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ quote $name }}
  namespace: {{ quote . }}
  labels: {{- include "fleetcap.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $.Release.Name }}-ca], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ quote $name }}
  namespace: {{ quote . }}
  labels: {{- include "fleetcap.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects: [{kind: ServiceAccount, name: {{ $jobs }}, namespace: {{ quote $.Release.Namespace }}}]
{{- end }}
{{- end }}
