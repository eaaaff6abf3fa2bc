# A new install by its printed steps, a workload that scales, and an upgrade. CI runs this one.
# shellcheck shell=bash source=tests/kubernetes/helpers.sh
. tests/kubernetes/helpers.sh

step "install, and run what the notes print"
helm install fleetcap "$CHART" --namespace fleetcap "${IMAGE[@]}" "${ONE_MACHINE[@]}" >/tmp/notes
awk '/^  (kubectl|helm) /, /^$/' /tmp/notes >/tmp/commands
bash -e /tmp/commands >/tmp/printed
says 'fraud-vendor +50' cat /tmp/printed
says 'Phase: +Succeeded' cat /tmp/printed
says '^fleetcap [0-9]' kubectl logs job/first-call
says fraud-vendor cli limit list --server '[::1]:7400'

step "start a workload"
upgrade "${LIMIT_AND_CALLER[@]}"
workload | start_load
is_undisturbed

step "upgrade, which restarts every node"
read -r secrets pods leases <<<"$(secrets_digest | cut -c 1-64) $(pod_ids | tr ' ' '|') $(lease_ids)"
upgrade --wait --set 'extraArgs={--log-level=debug}'
k rollout status statefulset/fleetcap >/dev/null
fails '' says "$pods" pod_ids
is "$(secrets_digest | cut -c 1-64) $(lease_ids)" "$secrets $leases"
is_undisturbed

step "roll out mistakes, which halt"
has_logged() { kubectl logs --selector app=claims --container fleetcap --tail 20 | grep "$1"; }
for mistake in 's/audience: fleetcap/audience: other/|for the audience' 's/--limit=fraud-vendor/--limit=fraud-vnedor/|fraud-vnedor'; do
  workload | sed "${mistake%|*}" | kubectl apply --filename - >/dev/null
  await has_logged "not ready until.*${mistake#*|}"
  fails 'timed out' kubectl rollout status deployment/claims --timeout 7s
done
workload | kubectl apply --filename - >/dev/null
kubectl rollout status deployment/claims --timeout 3m >/dev/null
is "$(lease_ids)" "$leases"
is_undisturbed

step "scale the workload past the cap, and back"
for pods in 6 2; do
  kubectl scale deployment/claims --replicas "$pods" >/dev/null
  await says "^$pods\$" bash -c 'kubectl --namespace fleetcap exec fleetcap-0 -- fleetcap lease list --output json | jq ".leases | length"'
  serve_calls
done
is "$(counts '[.peak, (.failed | keys)]')" "[$CAP,[\"full\"]]"
step "the vendor counted $(counts .)"
