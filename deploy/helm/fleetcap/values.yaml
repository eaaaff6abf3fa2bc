image:
  # Build deploy/Dockerfile, and push it to a registry of your own.
  repository: fleetcap
  # The chart's appVersion if empty.
  tag: ""
  # Kubernetes' default if empty.
  pullPolicy: ""
  pullSecrets: []

# 1, 3 or 5. The cluster's members follow it. Change it with Helm, and never with `kubectl scale`.
replicas: 3

# As in a file for `fleetcap apply`. They are applied after each install, upgrade and rollback.
#   - {name: fraud-vendor, max_concurrent: 50}
limits: []
# Whether that also deletes the limits that are not listed.
pruneLimits: false

# Who is let in, besides those in callersSecret. Each namespace that is named must exist, and is given the CA.
#   - {name: claims, role: agent, service_accounts: [default/claims], limits: [fraud-vendor]}
callers: []
# The audience that those service accounts' tokens must have. Give each release its own if they do not trust each other.
audience: fleetcap

# A Secret with tls.crt, tls.key and ca.crt. A certificate of your own must have the names
# *.RELEASE-peers.NAMESPACE.svc and RELEASE.NAMESPACE.svc. Empty turns TLS off.
tlsSecret: fleetcap-tls
# A Secret with callers.yaml, and the token files that it names. Empty needs allowUnauthenticated.
callersSecret: fleetcap-callers
# Whether those two are made if they do not exist. Turn it off if something else, such as cert-manager, is about to.
generateSecrets: true
allowUnauthenticated: false

# Pods that an upgrade goes on without, although they are down.
ignoreDownMembers: []

storage:
  size: 2Gi
  # The cluster's default if empty.
  className: ""

backups:
  # An existing volume claim for scheduled backups. Empty turns them off.
  claimName: ""
  schedule: "17 3 * * *"
  keep: 14

# These need Prometheus's operator.
monitoring:
  # PodMonitors for the nodes, and for each pod in the callers' namespaces that has a port called fleetcap.
  podMonitors: false
  # The key in callersSecret that has a viewer's token.
  tokenKey: viewer.token
  # A PrometheusRule with the alerts.
  rules: false
  # For those objects, so that your Prometheus selects them.
  labels: {}

# It lets in the release's own namespace, the callers' namespaces, and the peers in `from`.
networkPolicy:
  enabled: false
  from: []

resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}

# Each node needs a machine to itself. ScheduleAnyway lets them share, as in a cluster that has fewer machines than replicas.
spreadAcrossMachines: DoNotSchedule
# A podAntiAffinity here takes the place of the chart's.
affinity: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
logFormat: json
# More flags for `fleetcap serve`, such as --log-level=debug.
extraArgs: []
