image:
  # Build deploy/Dockerfile, and push it to a registry of your own.
  repository: fleetcap
  # The chart's appVersion if empty.
  tag: ""
  pullSecrets: []

# 1, 3 or 5. After raising it, add each new pod with `fleetcap cluster add`.
replicas: 3

# A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it. The certificate must have the names
# *.RELEASE-peers.NAMESPACE.svc and RELEASE.NAMESPACE.svc. Empty turns TLS off.
tlsSecret: fleetcap-tls
# A Secret with callers.yaml, and the token files that it names. Empty needs allowUnauthenticated.
callersSecret: fleetcap-callers
allowUnauthenticated: false

storage:
  size: 2Gi
  # The cluster's default if empty.
  className: ""

resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}

# ScheduleAnyway lets nodes share a machine, as in a cluster that has only one.
spreadAcrossMachines: DoNotSchedule
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
logFormat: json
