# Scheduled backups, an uninstall that keeps the data, and the manual's steps for a restore.
# shellcheck shell=bash source=tests/kubernetes/helpers.sh
. tests/kubernetes/helpers.sh

k apply --filename - <<END
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: backups}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
END
install --set backups.claimName=backups,backups.keep=2
cli limit set fraud-vendor --max-concurrent 7
id=$(cluster_id)

step "back up"
for _ in 1 2 3; do says 'backed up 1 limits' run_cron_job backup; done
volume=$(k get persistentvolume "$(k get persistentvolumeclaim backups --output 'jsonpath={.spec.volumeName}')" --output 'jsonpath={.spec.local.path}')
backups=("$volume"/*.backup)
is "${#backups[@]}" 2

uninstall() {
  local began=$SECONDS
  helm uninstall fleetcap --namespace fleetcap >/dev/null
  await says '^$' pod_ids
  step "uninstalled in $((SECONDS - began)) s"
}
uninstall
install
is "$(cluster_id)" "$id"

step "restore"
uninstall
k delete persistentvolumeclaims --selector app.kubernetes.io/name=fleetcap,app.kubernetes.io/instance=fleetcap
k delete configmap fleetcap-cluster
sed "s|fleetcap:0.1.0|test/fleetcap:new|; s|BACKUP|${backups[1]##*/}|" deploy/example-restore.yaml | k apply --filename -
k wait job/fleetcap-restore --for condition=Complete --timeout 2m
install
await has_voters 3
says 'fraud-vendor +7' cli limit list
[ "$(cluster_id)" != "$id" ]
