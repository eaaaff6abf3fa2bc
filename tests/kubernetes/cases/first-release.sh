# An upgrade from the first chart and image, with its Secrets and values, under load.
# shellcheck shell=bash source=tests/kubernetes/helpers.sh
. tests/kubernetes/helpers.sh

step "install the first release"
cd /tmp
openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=own-ca -keyout ca.key -out ca.crt 2>/dev/null
openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=nodes -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
  -addext basicConstraints=CA:FALSE -addext 'subjectAltName=DNS:fleetcap.fleetcap.svc,DNS:*.fleetcap-peers.fleetcap.svc' 2>/dev/null
openssl rand -hex 32 >admin.token
openssl rand -hex 32 >token
echo "callers:
  - {name: nodes, role: peer, certificate_names: ['*.fleetcap-peers.fleetcap.svc']}
  - {name: admin, role: admin, token_file: admin.token}
  - {name: claims, role: agent, token_file: token}" >callers.yaml
k create secret generic fleetcap-tls --from-file tls.crt --from-file tls.key --from-file ca.crt
k create secret generic fleetcap-callers --from-file callers.yaml --from-file admin.token --from-file token
kubectl create secret generic claims-fleetcap --from-file ca.crt --from-file token
cd /repository
helm install fleetcap /shared/first --namespace fleetcap --wait --set image.repository=test/fleetcap,image.tag=first >/dev/null
as_admin=(--server fleetcap.fleetcap.svc:7400 --tls-ca /secrets/tls/ca.crt --token-file /secrets/callers/admin.token)
await cli limit set fraud-vendor --max-concurrent "$CAP" "${as_admin[@]}"
workload | sed -e '/^ *projected:/,$d' -e '0,/fleetcap:new/s//fleetcap:first/' |
  cat - <(echo '          secret: {secretName: claims-fleetcap}') | start_load
id=$(cli cluster status --output json "${as_admin[@]}" | jq --raw-output .clusterId)

step "refuse what would strand a pod"
fails 'with replicas at 3' upgrade "${IMAGE[@]}" --set replicas=5
# Where there is no lookup, the chart cannot tell that this is an upgrade.
helm template fleetcap "$CHART" --namespace fleetcap "${IMAGE[@]}" --show-only templates/hook-prepare.yaml | k apply --filename - >/dev/null 2>&1
await says 'are both on node' k logs --selector app.kubernetes.io/name=fleetcap-jobs
k delete jobs,serviceaccounts,roles,rolebindings,configmaps --selector app.kubernetes.io/name=fleetcap-jobs >/dev/null

step "upgrade with the old values"
upgrade "${IMAGE[@]}" --wait
k rollout status statefulset/fleetcap >/dev/null
await has_voters 3
is "$(cluster_id) $(k get configmap fleetcap-cluster --output 'jsonpath={.data.id}')" "$id $id"
says "fraud-vendor +$CAP" cli limit list
is_undisturbed

step "upgrade with the new defaults, and grow"
pods=$(pod_ids)
helm upgrade fleetcap "$CHART" --namespace fleetcap --wait "${IMAGE[@]}" --set replicas=5 >/dev/null
await has_voters 5
says "$pods" pod_ids
is "$(k get statefulset fleetcap --output 'jsonpath={.spec.template.spec.affinity}')" ''
is "$(secret fleetcap-tls tls.crt)" "$(cat /tmp/tls.crt)"
is_undisturbed
step "the vendor counted $(counts .)"
