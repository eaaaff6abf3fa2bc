{{- /* It runs before the release's own objects exist or change, so it brings what it needs. */}}
{{- $name := printf "%s-hook" .Release.Name }}
{{- $when := dict "helm.sh/hook" "pre-install,pre-upgrade,pre-rollback" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $first := merge (dict "helm.sh/hook-weight" "-1") $when }}
{{- $metadata := dict "name" $name "labels" (include "fleetcap.jobLabels" . | fromYaml) "annotations" $first | toYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata | nindent 2 }}
rules:
  {{- include "fleetcap.memberRules" . | nindent 2 }}
  {{- if .Values.generateSecrets }}
  {{- include "fleetcap.certificateRules" . | trim | nindent 2 }}
  {{- with .Values.callersSecret }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [get, create, patch]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: v1
kind: ConfigMap
metadata: {{- $metadata | nindent 2 }}
data: {{- include "fleetcap.files" . | trim | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "fleetcap.jobName" (list . "prepare") }}
  labels: {{- include "fleetcap.jobLabels" . | nindent 4 }}
  annotations:
    {{- toYaml $when | nindent 4 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 600
  template:
    {{- include "fleetcap.jobPod" (list . "hook") | nindent 4 }}
      containers:
        - name: prepare
          {{- include "fleetcap.jobContainer" . | nindent 10 }}
          args:
            - chart
            - prepare
            - {{ .Release.Name | quote }}
            - --replicas={{ .Values.replicas }}
            - --limits=/values/limits.yaml
            - --callers=/secrets/callers/callers.yaml
            - --callers=/values/callers.yaml
            {{- include "fleetcap.secretFlags" . | trim | nindent 12 }}
            {{- with .Values.callersSecret }}
            - {{ printf "--callers-secret=%s" . | quote }}
            {{- end }}
            {{- if and (eq "apart" (include "fleetcap.placement" .)) (not (.Values.affinity).podAntiAffinity) }}
            - --apart
            {{- end }}
            {{- range .Values.ignoreDownMembers }}
            - {{ printf "--ignore-down=%s" . | quote }}
            {{- end }}
          volumeMounts:
            - {name: client, mountPath: /secrets/client, readOnly: true}
            - {name: values, mountPath: /values, readOnly: true}
            {{- if .Values.callersSecret }}
            - {name: callers, mountPath: /secrets/callers, readOnly: true}
            {{- end }}
      volumes:
        {{- include "fleetcap.clientVolume" (dict "Values" .Values "mayLackCA" true) | nindent 8 }}
        - name: values
          configMap: {name: {{ $name }}}
        {{- with .Values.callersSecret }}
        - name: callers
          secret: {secretName: {{ quote . }}, optional: true}
        {{- end }}
