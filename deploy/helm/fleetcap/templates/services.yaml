# For agents and operators. Any node answers any call.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "fleetcap.labels" . | nindent 4 }}
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {{- include "fleetcap.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
    - {name: http, port: 7401, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-peers
  labels: {{- include "fleetcap.labels" . | nindent 4 }}
spec:
  clusterIP: None
  ipFamilyPolicy: PreferDualStack
  # A node is ready only once there is a leader, which the nodes must reach each other to elect.
  publishNotReadyAddresses: true
  selector: {{- include "fleetcap.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
