# Alerting rules for what `noderoll serve --metrics-listen` shows.
groups:
  - name: noderoll
    rules:
      - alert: NoderollNodeStuck
        # A soak is meant to last.
        expr: time() - noderoll_node_phase_start_time_seconds{phase!="Soak"} > 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has been in {{ $labels.phase }} for over an hour; see `noderoll why {{ $labels.node }}`"
      - alert: NoderollRolloutHalted
        expr: noderoll_rollout_state{state="Halted", rollout!~"repair/.*"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rollout }} has halted; see `noderoll status {{ $labels.rollout }}`"
      - alert: NoderollAgentAway
        expr: noderoll_agent_connected == 0
        # Longer than a server takes to reboot.
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.hostname }} is disconnected; see `noderoll-agent status` there"
      - alert: NoderollNoLeader
        expr: absent(noderoll_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No coordinator leads, so no node starts or moves on
      - alert: NoderollStoreUnwritable
        expr: noderoll_store_writable == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The coordinator cannot write to its store; its log says why
      - alert: NoderollScheduleBlocked
        expr: noderoll_schedule_blocked == 1
        # A refused start is retried each minute, and a passing cause is soon gone.
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rollout }} does not start as scheduled; see `noderoll status {{ $labels.rollout }}`"
      - alert: NoderollRequestRefused
        expr: time() - noderoll_request_refused_time_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has been refused its {{ $labels.change }} for over an hour; see `noderoll why {{ $labels.host }}`"
      - alert: NoderollRepairNeedsAPerson
        expr: noderoll_rollout_state{state="Halted", rollout=~"repair/.*"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A repair has failed, or its host was given up; see `noderoll status {{ $labels.rollout }}`"
      - alert: NoderollRepairStopped
        expr: noderoll_repair_stopped == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nothing is being repaired in {{ $labels.cluster }}; `noderoll why` on a node that is down says why"
      - alert: NoderollNodeKeepsFailing
        expr: noderoll_node_repairs >= 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has needed {{ $value }} repairs in a row; see `noderoll logs {{ $labels.node }}`"
      - alert: NoderollPowerUnusable
        expr: noderoll_host_power{state=~"Unreachable|WrongEntry"} == 1
        # The power is read every five minutes.
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The power of {{ $labels.node }} is {{ $labels.state }}, so no repair could cut it; see `noderoll get hosts -o wide`"
