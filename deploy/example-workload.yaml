# An application with the agent as a native sidecar, for Kubernetes 1.29 or later. The agent starts before the
# application, and is stopped after it. The chart's `callers` must name this service account, with the role agent.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: claims
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: claims
spec:
  replicas: 10
  selector:
    matchLabels: {app: claims}
  template:
    metadata:
      labels: {app: claims}
    spec:
      serviceAccountName: claims
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: fleetcap
          image: fleetcap:0.1.0
          restartPolicy: Always
          args:
            - agent
            - --server=fleetcap.fleetcap.svc:7400
            - --tls-ca=/secrets/fleetcap/ca.crt
            - --token-file=/secrets/fleetcap/token
            - --limit=fraud-vendor
            - --upstream=https://api.example.com
            - --admin-listen=[::]:7403
            # The application has already exited by the time that a native sidecar is stopped.
            - --drain=0s
          ports:
            - {name: fleetcap, containerPort: 7403}
          # It fails while the control plane refuses this pod, so a rollout with a mistake in it halts.
          startupProbe:
            httpGet: {path: /readyz, port: 7403}
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: 7403}
          resources:
            requests: {cpu: 50m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: fleetcap, mountPath: /secrets/fleetcap, readOnly: true}
      containers:
        - name: claims
          image: registry.example.com/claims
          env:
            - {name: FRAUD_VENDOR_URL, value: "http://127.0.0.1:7402"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: fleetcap
          projected:
            sources:
              - serviceAccountToken: {audience: fleetcap, path: token}
              - configMap: {name: fleetcap-ca}
