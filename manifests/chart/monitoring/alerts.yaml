# A Prometheus rule file. For the Prometheus Operator, put it under the `spec` of a PrometheusRule.
groups:
  - name: ebpf-proxy
    rules:
      # Agents that are not there. A target is ours if its job says so, as the chart's does, or if it has had
      # our metrics. The alert itself remembers that for longer than an hour.
      - alert: EbpfProxyDown
        expr: >-
          up{job=~".*ebpf-proxy.*"} == 0
          or up == 0 and on (instance, job) (last_over_time(ebpf_proxy_build_info[1h]) or ALERTS{alertname="EbpfProxyDown"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} is down. Its Services are not updated, and if it has never run they are not served.
      # A pod that has no node or no address is no target. This one needs kube-state-metrics.
      - alert: EbpfProxyPodsUnavailable
        expr: >-
          kube_daemonset_status_number_unavailable{daemonset="ebpf-proxy"} > 0
          and changes(kube_daemonset_status_updated_number_scheduled{daemonset="ebpf-proxy"}[5m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} of the nodes that should have an agent have none that is ready.'
      - alert: EbpfProxyNotScraped
        expr: absent(up{job=~".*ebpf-proxy.*"}) and absent(ebpf_proxy_build_info)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus scrapes no agent, so none of their other alerts can fire.

      # The faults of `proxy-agent status`, which gives the details.
      - alert: EbpfProxyNotSynced
        expr: ebpf_proxy_fault{reason="not_synced"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} has not finished its first sync. The log says what it waits for.
      - alert: EbpfProxyApiServerLost
        expr: ebpf_proxy_fault{reason="api_server_lost"} == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} cannot watch the API server, and serves what it last knew. The log has the cause.
      - alert: EbpfProxyNotApplyingChanges
        expr: ebpf_proxy_fault{reason="changes_waiting"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Changes to Services are not reaching the maps on {{ $labels.instance }}.
      - alert: EbpfProxyProgramsMissing
        expr: ebpf_proxy_fault{reason="programs_missing"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A device on {{ $labels.instance }} lacks our programs.
      - alert: EbpfProxyNftablesTableMissing
        expr: ebpf_proxy_fault{reason="nftables_table_missing"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Our nftables table is missing on {{ $labels.instance }}, so nothing gets SNAT and the node reaches no Service.
      - alert: EbpfProxyForwardingOff
        expr: ebpf_proxy_fault{reason="forwarding_off"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: IP forwarding is off on {{ $labels.instance }}.
      - alert: EbpfProxyKubeProxyIsBack
        expr: ebpf_proxy_fault{reason="kube_proxy_rules"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: kube-proxy has rules on {{ $labels.instance }}, beside the agent. Stop it, and restart the agent to remove them.
      - alert: EbpfProxyDraining
        expr: ebpf_proxy_fault{reason="draining"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The datapath on {{ $labels.instance }} is draining, and takes no new connection.
      - alert: EbpfProxyConntrackFull
        expr: ebpf_proxy_fault{reason="conntrack_full"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The conntrack table on {{ $labels.instance }} is full. Raise --conntrack-max-per-core.
      - alert: EbpfProxyTableFull
        expr: ebpf_proxy_fault{reason="table_full"} == 1 unless on (instance, job) increase(ebpf_proxy_map_full_total[10m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A table on {{ $labels.instance }} is full. `proxy-agent status` names the flag to raise.
      - alert: EbpfProxyOutOfMemory
        expr: ebpf_proxy_fault{reason="out_of_memory"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The kernel has no memory for the maps on {{ $labels.instance }}. Raise the memory limit.
      - alert: EbpfProxyWritesFailing
        expr: ebpf_proxy_fault{reason="write_failed"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Writes to the maps on {{ $labels.instance }} keep failing. The log has the cause.
      - alert: EbpfProxyStateUnreadable
        expr: ebpf_proxy_fault{reason="unreadable"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} cannot read its own maps or rules, so it may miss other faults. The log has the cause.

      # Counters and levels.
      - alert: EbpfProxyMapFull
        expr: increase(ebpf_proxy_map_full_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The map {{ $labels.map }} on {{ $labels.instance }} is full. Raise {{ $labels.flag }}.
      - alert: EbpfProxyMapNearlyFull
        expr: ebpf_proxy_map_entries / ebpf_proxy_map_capacity > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The map {{ $labels.map }} on {{ $labels.instance }} is over 80% full. Raise {{ $labels.flag }}.
      - alert: EbpfProxyFlowTableFull
        expr: increase(ebpf_proxy_drops_total{reason=~"flow_table_full|out_of_memory"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: New connections on {{ $labels.instance }} fail for want of room. Raise --max-flows or the memory limit.
      - alert: EbpfProxyFlowsLeftToNetfilter
        expr: increase(ebpf_proxy_flow_fallbacks_total{reason!="possible_clash"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Netfilter translates new connections on {{ $labels.instance }} for want of room. Raise --max-flows or the memory limit.
      - alert: EbpfProxySourcePortsExhausted
        expr: increase(ebpf_proxy_drops_total{reason="ports_exhausted"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Source NAT on {{ $labels.instance }} has run out of ports towards a backend.
      - alert: EbpfProxyDrift
        expr: increase(ebpf_proxy_drift_repairs_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Something on {{ $labels.instance }} keeps changing our maps or detaching our programs.
      - alert: EbpfProxyProblems
        expr: max by (job) (ebpf_proxy_problems{reason!="TranslatedByNetfilter"}) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Some object cannot be honoured as written. The log and the Warning Events name it.
