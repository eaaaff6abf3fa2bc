apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-test
  labels: {{- include "fleetcap.jobLabels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "fleetcap.pod" . | nindent 2 }}
  serviceAccountName: {{ .Release.Name }}-jobs
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "fleetcap.jobContainer" . | nindent 6 }}
      args: [chart, test, --replicas={{ .Values.replicas }}]
      volumeMounts:
        - {name: client, mountPath: /secrets/client, readOnly: true}
  volumes: {{- include "fleetcap.clientVolume" . | nindent 4 }}
