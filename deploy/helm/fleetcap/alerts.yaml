groups:
  - name: fleetcap
    rules:
      - alert: FleetcapNoLeader
        expr: max by (job) (fleetcap_raft_has_leader) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: fleetcap has no leader, so pods are refusing calls
          runbook: docs/operations.md#fleetcapnoleader
      - alert: FleetcapNotScraped
        expr: >-
          absent(fleetcap_raft_is_leader)
          or max by (job) (fleetcap_raft_is_leader) == 0 and max by (job) (fleetcap_raft_has_leader) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus gets no metrics from fleetcap's leader, so the scrape fails or every node is down
          runbook: docs/operations.md#fleetcapnotscraped
      - alert: FleetcapSustainedRefusals
        expr: >-
          sum by (job, limit) (rate(fleetcap_limit_refused_total[5m]))
          > 0.02 * sum by (job, limit) (rate(fleetcap_limit_refused_total[5m]) + rate(fleetcap_limit_admitted_total[5m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Limit {{ $labels.limit }} has been refusing over 2% of its calls for 15 minutes
          runbook: docs/operations.md#fleetcapsustainedrefusals
      - alert: FleetcapLinkRefuses
        expr: >-
          max by (job, limit, link) (fleetcap_limit_link) and on (job, link) label_replace(
            sum by (job, limit) (rate(fleetcap_limit_refused_total[5m]))
            > 0.02 * sum by (job, limit) (rate(fleetcap_limit_refused_total[5m]) + rate(fleetcap_limit_admitted_total[5m])),
            "link", "$1", "limit", "(.*)"
          )
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Calls on {{ $labels.limit }} are held back by its link {{ $labels.link }}
          runbook: docs/operations.md#fleetcaplinkrefuses
      - alert: FleetcapCostsRefused
        expr: sum by (job, limit, reason) (rate(fleetcap_rejected_total{reason=~"cost_too_high|invalid_cost"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls on {{ $labels.limit }} are refused as {{ $labels.reason }}, which no retry can cure
          runbook: docs/operations.md#fleetcapcostsrefused
      - alert: FleetcapVendorPushesBack
        expr: >-
          sum by (job, limit) (rate(fleetcap_limit_outcomes_total{outcome="pushed_back"}[5m]))
          > 0.05 * sum by (job, limit) (rate(fleetcap_limit_outcomes_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The vendor behind {{ $labels.limit }} turns away over 5% of calls
          runbook: docs/operations.md#fleetcapvendorpushesback
      - alert: FleetcapVendorTakesLess
        expr: >-
          max by (job, limit) (fleetcap_limit_soft_target < 0.8 * (fleetcap_limit_max_concurrent or fleetcap_limit_max_rate))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The vendor behind {{ $labels.limit }} takes under 80% of the cap
          runbook: docs/operations.md#fleetcapvendortakesless
      - alert: FleetcapLimitPaused
        expr: >-
          max by (job, limit) (max_over_time(fleetcap_limit_paused_seconds[1m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The vendor behind {{ $labels.limit }} has kept the fleet paused for 5 minutes
          runbook: docs/operations.md#fleetcaplimitpaused
      - alert: FleetcapCallsTimeOut
        expr: >-
          sum by (job, limit) (rate(fleetcap_limit_outcomes_total{outcome="timed_out"}[5m]))
          > 0.05 * sum by (job, limit) (rate(fleetcap_limit_outcomes_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of calls on {{ $labels.limit }} time out, so the vendor may be over the cap
          runbook: docs/operations.md#fleetcapcallstimeout
      - alert: FleetcapLeasesExpired
        expr: sum by (job) (increase(fleetcap_leases_expired_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Pods died or were cut off while they held leases
          runbook: docs/operations.md#fleetcapleasesexpired
      - alert: FleetcapPodsHaveNoLease
        expr: sum by (job, limit) (rate(fleetcap_rejected_total{reason=~"no_lease|unauthorized|unknown_limit"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Pods cannot get a lease on {{ $labels.limit }}, and refuse every call
          runbook: docs/operations.md#fleetcappodshavenolease
      - alert: FleetcapLoweringNotEnforced
        expr: max by (job, limit) (fleetcap_limit_enforced == 0 unless fleetcap_limit_observing == 1) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Limit {{ $labels.limit }} was made stricter 10 minutes ago, and some pod does not obey yet
          runbook: docs/operations.md#fleetcaploweringnotenforced
      - alert: FleetcapSlowDisk
        expr: histogram_quantile(0.9, sum by (job, instance, le) (rate(fleetcap_disk_write_seconds_bucket[10m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Writes on {{ $labels.instance }} take over 250 ms
          runbook: docs/operations.md#fleetcapslowdisk
      - alert: FleetcapPodsRunWithoutLease
        expr: >-
          count by (job, limit) (
            fleetcap_lease_state{state="holding"} == 1 or max_over_time(fleetcap_unleased_calls[1m]) > 0
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Pods run calls on {{ $labels.limit }} with no valid lease, so the vendor can see more than the cap
          runbook: docs/operations.md#fleetcappodsrunwithoutlease
      - alert: FleetcapMemberLost
        expr: max by (job, node) (fleetcap_member_reachable) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The leader has not heard from node {{ $labels.node }} for 5 minutes
          runbook: docs/operations.md#fleetcapmemberlost
      - alert: FleetcapNodeStandsAlone
        expr: fleetcap_node_stands_alone == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} would found a second cluster if it lost its disk"
          runbook: docs/operations.md#fleetcapnodestandsalone
      - alert: FleetcapCertificateExpiring
        expr: fleetcap_certificate_expiry_timestamp_seconds - time() < 5 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A certificate of {{ $labels.instance }} expires within five days
          runbook: docs/operations.md#fleetcapcertificateexpiring
