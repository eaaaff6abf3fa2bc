# A real Prometheus with the shipped configuration, and the manual's steps for the dashboard and a port-forward.
# shellcheck shell=bash source=tests/kubernetes/helpers.sh
. tests/kubernetes/helpers.sh

install "${LIMIT_AND_CALLER[@]}" --set networkPolicy.enabled=true \
  --set-json 'callers[1]={"name": "prometheus", "role": "viewer", "service_accounts": ["default/prometheus"]}'
workload | start_load

step "scrape"
kubectl create serviceaccount prometheus
kubectl create clusterrole prometheus --verb list,watch --resource pods
kubectl create clusterrolebinding prometheus --clusterrole prometheus --serviceaccount default:prometheus
kubectl create configmap prometheus --from-file deploy/prometheus/kubernetes.yaml --from-file "$CHART/alerts.yaml"
kubectl apply --filename - <<END
apiVersion: v1
kind: Pod
metadata: {name: prometheus}
spec:
  serviceAccountName: prometheus
  securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: prometheus
      image: test/prometheus:1
      args: [--config.file=/config/kubernetes.yaml, --storage.tsdb.path=/data]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: config, mountPath: /config}, {name: data, mountPath: /data}, {name: fleetcap, mountPath: /fleetcap}]
  volumes:
    - {name: config, configMap: {name: prometheus}}
    - {name: data, emptyDir: {}}
    - name: fleetcap
$(sed -n 's/^#   /      /p' deploy/prometheus/kubernetes.yaml)
END
kubectl wait pod/prometheus --for condition=Ready --timeout 2m
prometheus=$(kubectl get pod prometheus --output 'jsonpath={.status.podIP}'):9090
query() { curl --silent --fail "$prometheus/api/v1/query" --data-urlencode "query=$1" | jq --compact-output "[.data.result[] | ${2:-.value[1]}]"; }
await says '^\["3"\]$' query 'sum(up{job="fleetcap"})'
await says '^\["2"\]$' query 'count(fleetcap_admitted_total{job="fleetcap-agents"} > 0)'
is "$(query 'max(fleetcap_limit_max_concurrent)') $(query 'ALERTS{alertstate="firing"}')" "[\"$CAP\"] []"

step "the dashboard, and commands through a port-forward"
cd /tmp
daemon forward kubectl --namespace fleetcap port-forward service/fleetcap 7400 7401
k get configmap fleetcap-ca --output 'jsonpath={.data.ca\.crt}' >ca.crt
k get secret fleetcap-callers --output 'jsonpath={.data.viewer\.token}' | base64 --decode >viewer.token
await says '<title>fleetcap' curl --silent --cacert ca.crt --user "any:$(cat viewer.token)" https://localhost:7401/
says fraud-vendor fleetcap limit list --tls-ca ca.crt --token-file viewer.token
says fraud-vendor fleetcap limit list --tls-ca ca.crt --token-file viewer.token --tls-server-name fleetcap.fleetcap.svc
says 'use https://' curl --silent http://localhost:7401/
fails 'the node uses TLS' fleetcap limit list
cd /repository

step "a scrape that fails"
upgrade "${LIMIT_AND_CALLER[@]}"
await says '^\["FleetcapNotScraped"\]$' query 'ALERTS{alertstate="firing"}' .metric.alertname
is "$(query 'count_over_time(ALERTS{alertname="FleetcapNoLeader"}[1h])')" '[]'
is_undisturbed
