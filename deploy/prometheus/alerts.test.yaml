# promtool test rules alerts.test.yaml. Each alert is first quiet, and then fires.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'fleetcap_raft_has_leader{job="f", instance="1"}', values: 1 1 0 0 0 0}
      - {series: 'fleetcap_raft_has_leader{job="f", instance="2"}', values: 0 0 1 0 0 0}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapNoLeader", alertstate="firing"}'
        eval_time: 3m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapNoLeader", alertstate="firing"}'
        eval_time: 4m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapNoLeader", alertstate="firing", severity="critical", job="f"}'
            value: 1
  # First the leader's scrape fails, and then the follower's too.
  - interval: 1m
    input_series:
      - {series: 'fleetcap_raft_is_leader{job="f", instance="1"}', values: 1 1 stale}
      - {series: 'fleetcap_raft_has_leader{job="f", instance="1"}', values: 1 1 stale}
      - {series: 'fleetcap_raft_is_leader{job="f", instance="2"}', values: 0x4 stale}
      - {series: 'fleetcap_raft_has_leader{job="f", instance="2"}', values: 1x4 stale}
    promql_expr_test:
      - expr: 'ALERTS{alertstate="firing"}'
        eval_time: 1m
        exp_samples: []
      - expr: 'ALERTS{alertstate="firing"}'
        eval_time: 4m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapNotScraped", alertstate="firing", severity="critical", job="f"}'
            value: 1
      - expr: 'ALERTS{alertstate="firing"}'
        eval_time: 7m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapNotScraped", alertstate="firing", severity="critical"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_limit_refused_total{job="f", limit="busy"}', values: 0+60x30}
      - {series: 'fleetcap_limit_refused_total{job="f", limit="burst"}', values: 0 0 900+0x28}
      - {series: 'fleetcap_limit_refused_total{job="f", limit="normal"}', values: 0+37x30}
      - {series: 'fleetcap_limit_admitted_total{job="f", limit="busy"}', values: 0+600x30}
      - {series: 'fleetcap_limit_admitted_total{job="f", limit="burst"}', values: 0+600x30}
      - {series: 'fleetcap_limit_admitted_total{job="f", limit="normal"}', values: 0+10500x30}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapSustainedRefusals", alertstate="firing"}'
        eval_time: 10m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapSustainedRefusals", alertstate="firing"}'
        eval_time: 20m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapSustainedRefusals", alertstate="firing", severity="warning", job="f", limit="busy"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_leases_expired_total{job="f"}', values: 3 3 3 0 0 0 1 1}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapLeasesExpired", alertstate="firing"}'
        eval_time: 5m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapLeasesExpired", alertstate="firing"}'
        eval_time: 7m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapLeasesExpired", alertstate="firing", severity="warning", job="f"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_rejected_total{job="f", limit="a", reason="no_lease"}', values: 0+0x5 9+9x10}
      - {series: 'fleetcap_rejected_total{job="f", limit="b", reason="full"}', values: 0+9x16}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapPodsHaveNoLease", alertstate="firing"}'
        eval_time: 7m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapPodsHaveNoLease", alertstate="firing"}'
        eval_time: 12m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapPodsHaveNoLease", alertstate="firing", severity="critical", job="f", limit="a"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_limit_enforced{job="f", limit="lowered"}', values: 1 0+0x20}
      - {series: 'fleetcap_limit_observing{job="f", limit="lowered"}', values: 0+0x21}
      - {series: 'fleetcap_limit_enforced{job="f", limit="observed"}', values: 0+0x21}
      - {series: 'fleetcap_limit_observing{job="f", limit="observed"}', values: 1+0x21}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapLoweringNotEnforced", alertstate="firing"}'
        eval_time: 9m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapLoweringNotEnforced", alertstate="firing"}'
        eval_time: 12m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapLoweringNotEnforced", alertstate="firing", severity="warning", job="f", limit="lowered"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_disk_write_seconds_bucket{job="f", instance="slow", le="0.128"}', values: 0+1x20}
      - {series: 'fleetcap_disk_write_seconds_bucket{job="f", instance="slow", le="1.024"}', values: 0+10x20}
      - {series: 'fleetcap_disk_write_seconds_bucket{job="f", instance="slow", le="+Inf"}', values: 0+10x20}
      - {series: 'fleetcap_disk_write_seconds_bucket{job="f", instance="quick", le="0.128"}', values: 0+10x20}
      - {series: 'fleetcap_disk_write_seconds_bucket{job="f", instance="quick", le="+Inf"}', values: 0+10x20}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapSlowDisk", alertstate="firing"}'
        eval_time: 5m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapSlowDisk", alertstate="firing"}'
        eval_time: 15m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapSlowDisk", alertstate="firing", severity="warning", job="f", instance="slow"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_lease_state{job="f", limit="held", state="holding"}', values: 0 0 0 1+0x10}
      - {series: 'fleetcap_unleased_calls{job="f", limit="capped"}', values: 0 0 0 2+0x10}
      - {series: 'fleetcap_unleased_calls{job="f", limit="brief"}', values: 0 3 0+0x10}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapPodsRunWithoutLease", alertstate="firing"}'
        eval_time: 3m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapPodsRunWithoutLease", alertstate="firing"}'
        eval_time: 8m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapPodsRunWithoutLease", alertstate="firing", severity="warning", job="f", limit="held"}'
            value: 1
          - labels: 'ALERTS{alertname="FleetcapPodsRunWithoutLease", alertstate="firing", severity="warning", job="f", limit="capped"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_member_reachable{job="f", node="2"}', values: 1 0+0x10}
      - {series: 'fleetcap_member_reachable{job="f", node="3"}', values: 1 0 0 1+0x10}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapMemberLost", alertstate="firing"}'
        eval_time: 4m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapMemberLost", alertstate="firing"}'
        eval_time: 8m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapMemberLost", alertstate="firing", severity="warning", job="f", node="2"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_node_stands_alone{job="f", instance="1"}', values: 1+0x40}
      - {series: 'fleetcap_node_stands_alone{job="f", instance="2"}', values: 0+0x40}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapNodeStandsAlone", alertstate="firing"}'
        eval_time: 20m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapNodeStandsAlone", alertstate="firing"}'
        eval_time: 35m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapNodeStandsAlone", alertstate="firing", severity="warning", job="f", instance="1"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_certificate_expiry_timestamp_seconds{job="f", kind="node"}', values: 432600+0x40}
      - {series: 'fleetcap_certificate_expiry_timestamp_seconds{job="f", kind="roots"}', values: 9000000+0x40}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapCertificateExpiring", alertstate="firing"}'
        eval_time: 15m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapCertificateExpiring", alertstate="firing"}'
        eval_time: 30m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapCertificateExpiring", alertstate="firing", severity="warning", job="f", kind="node"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_limit_outcomes_total{job="f", limit="bad", outcome="ok"}', values: 0+600x30}
      - {series: 'fleetcap_limit_outcomes_total{job="f", limit="bad", outcome="pushed_back"}', values: 0+60x30}
      - {series: 'fleetcap_limit_outcomes_total{job="f", limit="fine", outcome="ok"}', values: 0+600x30}
      - {series: 'fleetcap_limit_outcomes_total{job="f", limit="fine", outcome="pushed_back"}', values: 0+6x30}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapVendorPushesBack", alertstate="firing"}'
        eval_time: 8m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapVendorPushesBack", alertstate="firing"}'
        eval_time: 15m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapVendorPushesBack", alertstate="firing", severity="warning", job="f", limit="bad"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_limit_outcomes_total{job="f", limit="bad", outcome="ok"}', values: 0+600x30}
      - {series: 'fleetcap_limit_outcomes_total{job="f", limit="bad", outcome="timed_out"}', values: 0+60x30}
      - {series: 'fleetcap_limit_outcomes_total{job="f", limit="fine", outcome="ok"}', values: 0+600x30}
      - {series: 'fleetcap_limit_outcomes_total{job="f", limit="fine", outcome="timed_out"}', values: 0+6x30}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapCallsTimeOut", alertstate="firing"}'
        eval_time: 4m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapCallsTimeOut", alertstate="firing"}'
        eval_time: 10m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapCallsTimeOut", alertstate="firing", severity="warning", job="f", limit="bad"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_limit_max_rate{job="f", limit="bad"}', values: 120+0x30}
      - {series: 'fleetcap_limit_soft_target{job="f", limit="bad"}', values: 60+0x30}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapVendorTakesLess", alertstate="firing"}'
        eval_time: 20m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapVendorTakesLess", alertstate="firing", severity="warning", job="f", limit="bad"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_limit_max_concurrent{job="f", limit="bad"}', values: 50+0x30}
      - {series: 'fleetcap_limit_soft_target{job="f", limit="bad"}', values: 20+0x30}
      - {series: 'fleetcap_limit_max_concurrent{job="f", limit="fine"}', values: 50+0x30}
      - {series: 'fleetcap_limit_soft_target{job="f", limit="fine"}', values: 45+0x30}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapVendorTakesLess", alertstate="firing"}'
        eval_time: 10m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapVendorTakesLess", alertstate="firing"}'
        eval_time: 20m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapVendorTakesLess", alertstate="firing", severity="warning", job="f", limit="bad"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_limit_paused_seconds{job="f", limit="bad"}', values: 30+0x30}
      - {series: 'fleetcap_limit_paused_seconds{job="f", limit="fine"}', values: 0 30 0+0x28}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapLimitPaused", alertstate="firing"}'
        eval_time: 4m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapLimitPaused", alertstate="firing"}'
        eval_time: 10m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapLimitPaused", alertstate="firing", severity="warning", job="f", limit="bad"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_limit_link{job="f", limit="llm", link="tokens"}', values: 1+0x30}
      - {series: 'fleetcap_limit_link{job="f", limit="llm", link="requests"}', values: 1+0x30}
      - {series: 'fleetcap_limit_refused_total{job="f", limit="tokens"}', values: 0+60x30}
      - {series: 'fleetcap_limit_refused_total{job="f", limit="requests"}', values: 0+1x30}
      - {series: 'fleetcap_limit_admitted_total{job="f", limit="tokens"}', values: 0+600x30}
      - {series: 'fleetcap_limit_admitted_total{job="f", limit="requests"}', values: 0+600x30}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapLinkRefuses", alertstate="firing"}'
        eval_time: 10m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapLinkRefuses", alertstate="firing"}'
        eval_time: 20m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapLinkRefuses", alertstate="firing", severity="info", job="f", limit="llm", link="tokens"}'
            value: 1
  - interval: 1m
    input_series:
      - {series: 'fleetcap_rejected_total{job="f", limit="bad", reason="cost_too_high"}', values: 0+3x30}
      - {series: 'fleetcap_rejected_total{job="f", limit="once", reason="invalid_cost"}', values: 0 1+0x29}
    promql_expr_test:
      - expr: 'ALERTS{alertname="FleetcapCostsRefused", alertstate="firing"}'
        eval_time: 8m
        exp_samples: []
      - expr: 'ALERTS{alertname="FleetcapCostsRefused", alertstate="firing"}'
        eval_time: 15m
        exp_samples:
          - labels: 'ALERTS{alertname="FleetcapCostsRefused", alertstate="firing", severity="warning", job="f", limit="bad", reason="cost_too_high"}'
            value: 1
