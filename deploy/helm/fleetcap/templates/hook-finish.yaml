apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "fleetcap.jobName" (list . "finish") }}
  labels: {{- include "fleetcap.jobLabels" . | nindent 4 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 600
  template:
    {{- include "fleetcap.jobPod" (list . "jobs") | nindent 4 }}
      containers:
        {{- include "fleetcap.refreshContainer" . | nindent 8 }}
          # Where hooks run in no order, this has it wait for the Secret, so that two jobs never each make a CA.
          volumeMounts:
            - {name: client, mountPath: /secrets/client, readOnly: true}
        {{- if or .Values.limits .Values.pruneLimits }}
        - name: limits
          {{- include "fleetcap.jobContainer" . | nindent 10 }}
          args: [chart, apply, --file=/values/limits.yaml{{ if .Values.pruneLimits }}, --prune{{ end }}]
          volumeMounts:
            - {name: client, mountPath: /secrets/client, readOnly: true}
            - {name: values, mountPath: /values, readOnly: true}
        {{- end }}
      volumes:
        {{- include "fleetcap.clientVolume" . | nindent 8 }}
        - name: values
          configMap: {name: {{ .Release.Name }}-files}
