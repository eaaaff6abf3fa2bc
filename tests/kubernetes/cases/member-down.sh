# Upgrades and rollouts while a member is down.
# shellcheck shell=bash source=tests/kubernetes/helpers.sh
. tests/kubernetes/helpers.sh

install "${LIMIT_AND_CALLER[@]}"
workload | start_load

step "a mistake in the values changes nothing"
fails 'max_concurent' upgrade --set-json 'limits=[{"name": "fraud-vendor", "max_concurent": 5}]'
fails 'use admin, viewer' upgrade --set-json 'callers=[{"name": "x", "role": "root", "service_accounts": ["default/x"]}]'
fails 'there is no Secret typo' upgrade --set tlsSecret=typo

step "a rollout that fails at its first pod can be rolled back"
upgrade --set 'extraArgs={--no-such-flag}'
await says no-such-flag k logs fleetcap-2
helm rollback fleetcap 1 --namespace fleetcap --wait >/dev/null
await has_voters 3

step "an upgrade is refused"
stop_member fleetcap-0
await says 'no FORMAT file' k logs fleetcap-0
pods=$(pod_ids)
fails 'not ready: fleetcap-0' upgrade --set logFormat=text
is "$(pod_ids)" "$pods"

step "the way past it starts a rollout, whose first pod waits for the member"
upgrade --set 'logFormat=text,ignoreDownMembers={fleetcap-0}'
await says 'no quorum without this node' k logs fleetcap-2
for _ in 1 2 3 4 5 6 7 8; do is_undisturbed; done
is "$(pod_ids)" "$pods"
restart_member fleetcap-0
k rollout status statefulset/fleetcap --timeout 5m >/dev/null
await has_voters 3
is_undisturbed
step "the vendor counted $(counts .)"

step "with no quorum, the status is still shown"
stop_member fleetcap-1
stop_member fleetcap-2
k wait pod/fleetcap-0 --for condition=Ready=false --timeout 2m
await says 'no leader' cli cluster status
fails 'a majority of the nodes must be up' cli limit list
