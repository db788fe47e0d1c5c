# For `promtool test rules`: each alert stays quiet while things are merely slow, and then fires.
rule_files: [../../../examples/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'noderoll_node_phase_start_time_seconds{node="w1", phase="Drain"}', values: "0x70"}
      - {series: 'noderoll_node_phase_start_time_seconds{node="w2", phase="Soak"}', values: "0x70"}
      - {series: 'noderoll_rollout_state{rollout="patch", state="Halted"}', values: 1x70}
      - {series: 'noderoll_agent_connected{hostname="w1"}', values: "0x70"}
      - {series: 'noderoll_schedule_blocked{rollout="patch"}', values: 1x70}
      - {series: 'noderoll_schedule_blocked{rollout="retried"}', values: 0x59 1x10}
      - {series: 'noderoll_request_refused_time_seconds{node="w1", change="reboot"}', values: "0x70"}
      - {series: 'noderoll_rollout_state{rollout="repair/w1", state="Halted"}', values: 1x70}
      - {series: 'noderoll_repair_stopped{cluster="default"}', values: 1x70}
      - {series: 'noderoll_node_repairs{node="w1"}', values: 2x70}
      - {series: 'noderoll_node_repairs{node="w2"}', values: 1x70}
      - {series: 'noderoll_host_power{node="w1", state="Unreachable"}', values: 1x70}
      - {series: 'noderoll_host_power{node="w2", state="On"}', values: 1x70}
      - {series: noderoll_store_writable, values: 1x9 0x60}
      - {series: noderoll_leader, values: 1x9 0x60}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="NoderollNodeStuck"}', value: 1}
          - {labels: '{alertname="NoderollRolloutHalted"}', value: 1}
          - {labels: '{alertname="NoderollAgentAway"}', value: 1}
          - {labels: '{alertname="NoderollNoLeader"}', value: 1}
          - {labels: '{alertname="NoderollStoreUnwritable"}', value: 1}
          - {labels: '{alertname="NoderollScheduleBlocked"}', value: 1}
          - {labels: '{alertname="NoderollRequestRefused"}', value: 1}
          - {labels: '{alertname="NoderollRepairNeedsAPerson"}', value: 1}
          - {labels: '{alertname="NoderollRepairStopped"}', value: 1}
          - {labels: '{alertname="NoderollNodeKeepsFailing"}', value: 1}
          - {labels: '{alertname="NoderollPowerUnusable"}', value: 1}
