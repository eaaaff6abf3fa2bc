{{- $name := .Release.Name | trunc 44 | trimSuffix "-" }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $name }}-refresh
  labels: {{- include "fleetcap.labels" . | nindent 4 }}
spec:
  schedule: "43 4 * * *"
  suspend: {{ empty .Values.tlsSecret }}
  concurrencyPolicy: Replace
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      template:
        {{- include "fleetcap.jobPod" (list . "jobs") | nindent 8 }}
          containers: {{- include "fleetcap.refreshContainer" . | nindent 12 }}
{{- if (.Values.backups).claimName }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $name }}-backup
  labels: {{- include "fleetcap.labels" . | nindent 4 }}
spec:
  schedule: {{ .Values.backups.schedule | default "17 3 * * *" | quote }}
  concurrencyPolicy: Replace
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      template:
        {{- include "fleetcap.jobPod" (list . "jobs") | nindent 8 }}
          automountServiceAccountToken: false
          containers:
            - name: backup
              {{- include "fleetcap.jobContainer" . | nindent 14 }}
              args: [chart, backup, /backups, --release={{ .Release.Name }}, --keep={{ .Values.backups.keep | default 14 | int }}]
              volumeMounts:
                - {name: client, mountPath: /secrets/client, readOnly: true}
                - {name: backups, mountPath: /backups}
          volumes:
            {{- include "fleetcap.clientVolume" . | nindent 12 }}
            - name: backups
              persistentVolumeClaim: {claimName: {{ quote .Values.backups.claimName }}}
{{- end }}
