#!/usr/bin/env bash
# post.sh URL BYTES TIMES: prints the status and fleetcap's refusal, or else the body, of each POST.
set -euo pipefail
for _ in $(seq "$3"); do
  read -r status refusal < <(head -c "$2" /dev/zero |
    curl -sS --data-binary @- -o reply -w '%{http_code} %header{fleetcap-rejected}\n' "$1")
  echo "$status ${refusal:-$(cat reply)}"
done
