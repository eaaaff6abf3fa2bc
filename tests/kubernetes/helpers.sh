# What the cases share. They run inside the node, from the top of the repository.
# shellcheck shell=bash disable=SC2034
set -Eeuo pipefail
[ -d /shared ] && [ "$(hostname)" = node ] || { echo "use tests/kubernetes/run" >&2 && exit 2; }
trap 'echo "failed at ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND" >&2' ERR

NODE_IP=10.200.0.1
ISSUER=https://kubernetes.default.svc
VENDOR=http://$NODE_IP:9000
CAP=10
CHART=deploy/helm/fleetcap
IMAGE=(--set 'image.repository=test/fleetcap,image.tag=new')
ONE_MACHINE=(--set spreadAcrossMachines=ScheduleAnyway)
LIMIT_AND_CALLER=(
  --set-json "limits=[{\"name\": \"fraud-vendor\", \"max_concurrent\": $CAP}]"
  --set-json 'callers=[{"name": "claims", "role": "agent", "service_accounts": ["default/claims"], "limits": ["fraud-vendor"]}]'
)

step() { echo "$SECONDS s: $*"; }

# daemon NAME COMMAND...
daemon() {
  setsid "${@:2}" >>"/tmp/$1.log" 2>&1 </dev/null &
  echo $! >"/run/$1.pid"
  disown
}

# Repeats a command until it succeeds. The time limit only ends what would never have happened.
await() {
  local began=$SECONDS
  until "$@" >/tmp/awaited 2>&1; do
    if ((SECONDS - began > 180)); then
      echo "gave up on: $*" >&2
      cat /tmp/awaited >&2
      return 1
    fi
    sleep 0.5
  done
}

# says WORDS COMMAND...: it must succeed, and print something that matches.
says() {
  local output
  output=$("${@:2}" 2>&1) && grep --quiet --extended-regexp -- "$1" <<<"$output" && return
  echo "\"$1\" is not what came of ${*:2}: $output" >&2
  return 1
}

# fails WORDS COMMAND...
fails() {
  local output
  ! output=$("${@:2}" 2>&1) && grep --quiet --extended-regexp -- "$1" <<<"$output" && return
  echo "no failure with \"$1\" came of ${*:2}: $output" >&2
  return 1
}

is() {
  [ "$1" = "$2" ] || { echo "\"$1\" is not \"$2\"" >&2 && return 1; }
}

k() { kubectl --namespace fleetcap "$@"; }
cli() { k exec "${POD:-fleetcap-0}" -- fleetcap "$@"; }
install() { helm install fleetcap "$CHART" --namespace fleetcap --wait "${IMAGE[@]}" "${ONE_MACHINE[@]}" "$@" >/dev/null; }
upgrade() { helm upgrade fleetcap "$CHART" --namespace fleetcap --reuse-values "$@" >/dev/null; }
cluster_id() { cli cluster status --output json | jq --exit-status --raw-output .clusterId; }
secret() { k get secret "$1" --output json | jq --raw-output --arg key "$2" '.data[$key] | @base64d'; }
secrets_digest() { k get secrets fleetcap-ca fleetcap-tls fleetcap-callers --output json | jq '.items[].data' | sha256sum; }
pod_ids() { k get pods --selector app.kubernetes.io/name=fleetcap --output 'jsonpath={.items[*].metadata.uid}'; }

# kubectl's own wait can miss a pod's end if another has taken its name.
replace_pods() {
  local old
  old=$(pod_ids)
  k delete pods --selector app.kubernetes.io/name=fleetcap --wait=false "$@" >/dev/null
  await fails '' says "${old// /|}" pod_ids
}

# The cluster has so many members, and each is a voter that answers.
has_voters() {
  cli cluster status --output json | jq --exit-status --argjson count "$1" \
    '.members | length == $count and all(.reachable and (.role == "leader" or .role == "follower"))' >/dev/null
}

run_cron_job() {
  local job=$1-$RANDOM
  k create job "$job" --from "cronjob/fleetcap-$1" >/dev/null
  k wait "job/$job" --for condition=Complete --timeout 2m >/dev/null
  k logs "job/$job"
}

# The example workload, with its images and its upstream filled in. Each pod makes three calls at once.
workload() {
  sed -e "s|fleetcap:0.1.0|test/fleetcap:new|; s|https://api.example.com|$VENDOR|; s|replicas: 10|replicas: 2|" \
    -e "s|image: registry.example.com/claims|image: test/fleetcap:new\n          args: [test-web-load, callers, '3', 'http://127.0.0.1:7402', '$VENDOR']|" \
    deploy/example-workload.yaml
}

# Starts the vendor, and the workload that is on standard input.
start_load() {
  daemon vendor fleetcap test-web-load vendor "$NODE_IP:9000"
  await counts .peak
  kubectl apply --filename - >/dev/null
  kubectl rollout status deployment/claims --timeout 3m >/dev/null
  serve_calls
}

counts() { curl --silent --fail "$VENDOR/counts" | jq --compact-output "$1"; }
has_completed() { (($(counts .completed) >= $1)); }
serve_calls() { await has_completed $(($(counts .completed) + 300)); }
lease_ids() { cli lease list --output json | jq --compact-output '[.leases[].id] | sort'; }

# Calls are being served, none has ever failed, and the vendor has never had more than the cap.
is_undisturbed() {
  serve_calls
  is "$(counts "[.failed, .peak <= $CAP]")" '[{},true]'
}

# stop_member POD keeps a pod's node from starting, as a broken disk would, until restart_member POD.
volume_of() { k get persistentvolume "$(k get "persistentvolumeclaim/data-$1" --output 'jsonpath={.spec.volumeName}')" --output 'jsonpath={.spec.local.path}'; }
stop_member() {
  local volume
  volume=$(volume_of "$1")
  mv "$volume/FORMAT" "$volume/FORMAT.away"
  k delete pod "$1" --grace-period 1 >/dev/null
}
restart_member() {
  local volume
  volume=$(volume_of "$1")
  mv "$volume/FORMAT.away" "$volume/FORMAT"
  k delete pod "$1" >/dev/null
}
