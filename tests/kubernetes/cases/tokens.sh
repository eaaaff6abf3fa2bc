# Who is let in, an outage of the API server, and a change to a Secret.
# shellcheck shell=bash source=tests/kubernetes/helpers.sh
. tests/kubernetes/helpers.sh

install "${LIMIT_AND_CALLER[@]}"
workload | start_load
secret fleetcap-tls ca.crt >/tmp/ca.crt
service=$(k get service fleetcap --output 'jsonpath={.spec.clusterIP}')
export FLEETCAP_SERVER=$service:7400 FLEETCAP_TLS_CA=/tmp/ca.crt FLEETCAP_TLS_SERVER_NAME=fleetcap.fleetcap.svc
as() { FLEETCAP_TOKEN=$1 fleetcap "${@:2}"; }
encode() { basenc --base64url --wrap 0 | tr -d =; }

# The API server makes no token that has expired or names another issuer, so these are signed here with its key.
signed() {
  local real text
  real=$(kubectl create token claims --audience fleetcap)
  text=${real%%.*}.$(jq --raw-input --compact-output "split(\".\")[1] | gsub(\"-\"; \"+\") | gsub(\"_\"; \"/\") | @base64d | fromjson | $1" <<<"$real" | encode)
  echo "$text.$(printf %s "$text" | openssl dgst -sha256 -sign "${2:-/run/kubernetes/api.key}" | encode)"
}

step "tokens"
job=(run --limit fraud-vendor --max-wait 5s -- echo ran)
says ran as "$(kubectl create token claims --audience fleetcap)" "${job[@]}"
says ran as "$(signed .)" "${job[@]}"
fails 'has the role agent' as "$(signed .)" limit list
fails unauthorized as "$(signed .)" run --limit other -- true
fails 'no caller has the service account "default/default"' as "$(kubectl create token default --audience fleetcap)" limit list
fails 'for the audience "fleetcap"' as "$(kubectl create token claims)" limit list
fails 'has expired' as "$(signed '.exp = .nbf - 60')" limit list
fails 'not from the issuer' as "$(signed '.iss = "https://other.example"')" limit list
openssl genrsa -out /tmp/other.key 2>/dev/null
fails 'is not valid' as "$(signed . /tmp/other.key)" limit list
fails 'show a bearer token' fleetcap limit list

step "the nodes' rights"
may() { kubectl auth can-i --as system:serviceaccount:fleetcap:fleetcap --namespace fleetcap "$@"; }
says yes may get pods/fleetcap-0
for action in 'get secrets/fleetcap-ca' 'list pods' 'create pods' 'patch statefulsets/fleetcap' 'patch configmaps/fleetcap-files'; do
  read -r -a words <<<"$action"
  fails no may "${words[@]}"
done

step "an outage of the API server, with a change of leader and a token that expires"
admin=$(secret fleetcap-callers admin.token)
leases=$(lease_ids)
brief=$(signed '.exp = .nbf + 5')
valid=$(signed .)
FLEETCAP_TOKEN=$brief fleetcap run --limit fraud-vendor -- sleep 35 &
holder=$!
await says sleep as "$admin" lease list
kill -STOP "$(cat /run/api.pid)"
wait "$holder"
fails 'has expired' as "$brief" limit list
as "$admin" cluster transfer-leader
says ran as "$valid" "${job[@]}"
for _ in 1 2 3 4 5 6; do is_undisturbed; done
kill -CONT "$(cat /run/api.pid)"
await says . kubectl get --raw /readyz
is "$(lease_ids)" "$leases"

step "a change to a Secret"
new=$(openssl rand -hex 32)
tokens() { cli cluster credentials --output json | jq --compact-output '[.members[].credentials.tokens]'; }
is "$(tokens)" '[3,3,3]'
began=$SECONDS
k patch secret fleetcap-callers --patch "{\"stringData\": {\"admin.token\": \"$admin\\n$new\"}}" >/dev/null
await says '4,4,4' tokens
step "it reached every node after $((SECONDS - began)) s"
for _ in 1 2 3 4 5 6; do says fraud-vendor as "$new" limit list; done
began=$SECONDS
k patch secret fleetcap-callers --patch "{\"stringData\": {\"admin.token\": \"$new\"}}" >/dev/null
run_cron_job refresh
await says '3,3,3' tokens
step "with the refresh job, after $((SECONDS - began)) s"
fails 'not known' as "$admin" limit list
cli cluster credentials
is_undisturbed
