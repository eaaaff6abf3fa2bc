# Every pod is deleted at once, while DNS still has their old addresses.
# shellcheck shell=bash source=tests/kubernetes/helpers.sh
. tests/kubernetes/helpers.sh

install "${LIMIT_AND_CALLER[@]}"
workload | start_load
leases=$(lease_ids)

for _ in 1 2 3; do
  began=$SECONDS
  replace_pods
  await has_voters 3
  step "deleted in the usual way, and whole after $((SECONDS - began)) s"
  is_undisturbed
done
is "$(lease_ids)" "$leases"

# Now they cannot take turns, so a lease lasts only if Kubernetes is quick enough.
for _ in 1 2 3; do
  began=$SECONDS
  replace_pods --grace-period 1
  await has_voters 3
  took=$((SECONDS - began))
  serve_calls
  step "killed, and whole after $took s; the vendor has counted $(counts .)"
done
is "$(counts ".peak <= $CAP")" true
