# The members follow replicas, and lost volumes are replaced.
# shellcheck shell=bash source=tests/kubernetes/helpers.sh
. tests/kubernetes/helpers.sh

install "${LIMIT_AND_CALLER[@]}" --set replicas=1
workload | start_load
id=$(cluster_id)

resize() {
  step "to $1 replicas"
  upgrade --wait --set "replicas=$1"
  await has_voters "$1"
  await says "^$1\$" bash -c 'kubectl --namespace fleetcap get pods --selector app.kubernetes.io/name=fleetcap --no-headers | wc -l'
  is_undisturbed
}
resize 3
step "roll back to 1"
helm rollback fleetcap 1 --namespace fleetcap --wait >/dev/null
await fails 'not found' k get pod fleetcap-1
has_voters 1
is_undisturbed
for replicas in 5 3 5 3; do resize "$replicas"; done

step "lose a volume"
k delete persistentvolumeclaim data-fleetcap-1 --wait=false >/dev/null
k delete pod fleetcap-1 >/dev/null
await says 'joined the cluster' k logs fleetcap-1
await has_voters 3
is_undisturbed

resize 5
step "shrink with no hook, and with a member down"
stop_member fleetcap-4
upgrade --no-hooks --set replicas=3
await has_voters 3
is_undisturbed
step "the vendor counted $(counts .)"

step "shrink with no hook, while every pod is told to stop"
upgrade --no-hooks --set replicas=1
k delete pod fleetcap-0 >/dev/null
await has_voters 1
is "$(cluster_id) $(counts ".peak <= $CAP")" "$id true"

step "lose every volume"
upgrade --wait --set replicas=3
await has_voters 3
k delete persistentvolumeclaims --all --wait=false >/dev/null
replace_pods --grace-period 1
for pod in 0 1 2; do await says "records the cluster $id" k logs "fleetcap-$pod"; done
fails 'records the cluster' cli limit list
k delete configmap fleetcap-cluster >/dev/null
await has_voters 3
[ "$(cluster_id)" != "$id" ]

step "the record names another cluster than the volumes do"
k patch configmap fleetcap-cluster --patch "{\"data\": {\"id\": \"$id\"}}" >/dev/null
replace_pods --grace-period 1
for pod in 0 1 2; do await says "records the cluster $id" k logs "fleetcap-$pod"; done
kill -STOP "$(cat /run/api.pid)"
sleep 10
kill -CONT "$(cat /run/api.pid)"
await fails 'records the cluster' cli cluster status
fails '' says 'joined the cluster' k logs --selector app.kubernetes.io/name=fleetcap --tail 100
k delete pod fleetcap-0 --timeout 1m >/dev/null
