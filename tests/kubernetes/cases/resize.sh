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

step "shrink with no hook"
upgrade --no-hooks --set replicas=1
await fails 'not found' k get pod fleetcap-1
await has_voters 1
is "$(cluster_id)" "$id"
is_undisturbed
step "the vendor counted $(counts .)"

step "lose every volume"
resize 3
k delete persistentvolumeclaims --all --wait=false >/dev/null
k delete pods --selector app.kubernetes.io/name=fleetcap --grace-period 1 >/dev/null
for pod in 0 1 2; do await says "records the cluster $id" k logs "fleetcap-$pod"; done
fails 'records the cluster' cli limit list
k delete configmap fleetcap-cluster >/dev/null
await has_voters 3
[ "$(cluster_id)" != "$id" ]
