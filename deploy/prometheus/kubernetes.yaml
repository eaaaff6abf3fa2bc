# For a Prometheus that runs in Kubernetes with no operator, and a release called fleetcap in the namespace fleetcap.
# Its service account must be a caller with the role viewer, and be allowed to list and watch pods. Mount this at /fleetcap:
#
#   projected:
#     sources:
#       - serviceAccountToken: {audience: fleetcap, path: token}
#       - configMap: {name: fleetcap-ca}
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: fleetcap
    scheme: https
    authorization: {credentials_file: /fleetcap/token}
    # Each node is scraped at its IP address, which its certificate does not have.
    tls_config: {ca_file: /fleetcap/ca.crt, server_name: fleetcap.fleetcap.svc}
    kubernetes_sd_configs:
      - {role: pod, namespaces: {names: [fleetcap]}}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name, __meta_kubernetes_pod_container_port_name]
        regex: fleetcap;http
        action: keep
      - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}

  # Every pod that has a port called fleetcap, as the example workload's sidecar does.
  - job_name: fleetcap-agents
    kubernetes_sd_configs:
      - {role: pod}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: fleetcap, action: keep}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}
