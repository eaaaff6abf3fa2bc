# The chart with no Helm release, as GitOps tools apply it, and the renewal of its certificate.
# shellcheck shell=bash source=tests/kubernetes/helpers.sh
. tests/kubernetes/helpers.sh

render() { helm template fleetcap "$CHART" --namespace fleetcap --skip-tests "${IMAGE[@]}" "${LIMIT_AND_CALLER[@]}" "$@"; }
# Objects in the callers' namespaces name their own, so the release's cannot be given as a flag.
apply() { render "$@" | KUBECONFIG=/tmp/config kubectl apply --filename - >/dev/null; }
cp "$KUBECONFIG" /tmp/config
KUBECONFIG=/tmp/config kubectl config set-context --current --namespace fleetcap >/dev/null

step "by default, one machine takes only one node"
is "$(render | sha256sum)" "$(render | sha256sum)"
apply --set limits=null
await says "anti-affinity" k get events
await says 'needs every peer' bash -c 'kubectl --namespace fleetcap logs --selector app.kubernetes.io/name=fleetcap'
is "$(k get pods --selector app.kubernetes.io/name=fleetcap --field-selector status.phase=Pending --no-headers | wc -l)" 2
secrets=$(secrets_digest)

step "let them share it"
k delete statefulset fleetcap --cascade=foreground >/dev/null
apply "${ONE_MACHINE[@]}"
await says "fraud-vendor +$CAP" cli limit list
workload | start_load

step "apply a change"
apply "${ONE_MACHINE[@]}" --set logFormat=text
k rollout status statefulset/fleetcap --timeout 5m >/dev/null
is "$(secrets_digest)" "$secrets"
is_undisturbed

step "renew a certificate that is near its end"
cd /tmp
run_cron_job refresh
is "$(secrets_digest)" "$secrets"
secret fleetcap-tls ca.crt >root.crt
secret fleetcap-tls tls.crt >first.crt
secret fleetcap-ca ca.key >root.key
/tools/bin/openssl x509 -in first.crt -CA root.crt -CAkey root.key -set_serial 0x1234 -out old.crt \
  -not_before "$(date --utc --date '300 days ago' +%Y%m%d%H%M%SZ)" -not_after "$(date --utc --date '65 days' +%Y%m%d%H%M%SZ)" 2>/dev/null
k patch secret fleetcap-tls --patch "{\"data\": {\"tls.crt\": \"$(base64 --wrap 0 old.crt)\"}}" >/dev/null
says 'wrote the Secret fleetcap-tls' run_cron_job refresh
secret fleetcap-tls tls.crt >new.crt
openssl x509 -in new.crt -noout -checkend $((360 * 86400))
openssl verify -x509_strict -CAfile root.crt new.crt
serial=$(openssl x509 -in new.crt -noout -serial)
serials() { cli cluster credentials | grep --count "${serial#serial=}"; }
await says '^3$' serials
# Each agent and node then makes a new connection.
replace_pods --grace-period 600
await has_voters 3
is_undisturbed

step "with no TLS and no authentication"
cd /repository
kubectl create namespace open >/dev/null
helm install other "$CHART" --namespace open --wait "${IMAGE[@]}" --set replicas=1,tlsSecret=,callersSecret=,allowUnauthenticated=true \
  --set-json 'limits=[{"name": "big", "max_concurrent": 1000000}]' >/dev/null
says 'big +1000000' kubectl --namespace open exec other-0 -- fleetcap limit list
helm test other --namespace open >/dev/null
fails 'was made for the release fleetcap' helm install second "$CHART" --namespace fleetcap "${IMAGE[@]}"
