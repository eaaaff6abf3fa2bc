# Restores a backup as the first node of a release called fleetcap. docs/kubernetes.md has the steps around it.
# Set the image, the backup's name and the backups' claim, and give the new claim the chart's size and class.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data-fleetcap-0
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 2Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fleetcap-restore
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: restore
          image: fleetcap:0.1.0
          args: [restore, /backups/BACKUP, --data-dir=/data, --node-id=fleetcap-0]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: backups, mountPath: /backups, readOnly: true}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: data-fleetcap-0}
        - name: backups
          persistentVolumeClaim: {claimName: backups}
