# For `promtool test rules`. Each case asks which alerts fire, all of them, so one too many fails it too.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy agent, beside somebody else's dead target
    interval: 1m
    input_series:
      - {series: 'up{job="kube-system/ebpf-proxy", instance="a"}', values: 1x30}
      - {series: 'ebpf_proxy_build_info{job="kube-system/ebpf-proxy", instance="a"}', values: 1x30}
      - {series: 'ebpf_proxy_fault{instance="a", reason="forwarding_off"}', values: 0x30}
      # A new pod's device, now and then.
      - {series: 'ebpf_proxy_fault{instance="a", reason="programs_missing"}', values: 0x26 1 0 1 1}
      - {series: 'ebpf_proxy_problems{instance="a", reason="TranslatedByNetfilter"}', values: 1x30}
      - {series: 'up{job="other", instance="a"}', values: 0x30}
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: an agent stays down for hours, under a job of any name, and comes back
    interval: 1m
    input_series:
      - {series: 'up{job="proxy", instance="a"}', values: 1x9 0x199 1x9}
      - {series: 'ebpf_proxy_build_info{job="proxy", instance="a"}', values: 1x9 stale _x199 1x9}
      - {series: 'ebpf_proxy_build_info{job="proxy", instance="b"}', values: 1x220}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - {expr: *firing, eval_time: 15m, exp_samples: &down [{labels: '{alertname="EbpfProxyDown", instance="a"}', value: 1}]}
      - {expr: *firing, eval_time: 200m, exp_samples: *down}
      - {expr: *firing, eval_time: 215m, exp_samples: []}

  - name: an agent has never started
    interval: 1m
    input_series:
      - {series: 'up{job="kube-system/ebpf-proxy", instance="a"}', values: 0x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 200m, exp_samples: *down}
    alert_rule_test:
      - alertname: EbpfProxyDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: kube-system/ebpf-proxy, instance: a}
            exp_annotations:
              summary: The agent on a is down. Its Services are not updated, and if it has never run they are not served.

  - name: no pod is a target, and a rollout that moves on is no fault
    interval: 1m
    input_series:
      - {series: 'kube_daemonset_status_number_unavailable{daemonset="ebpf-proxy"}', values: 2x60}
      - {series: 'kube_daemonset_status_updated_number_scheduled{daemonset="ebpf-proxy"}', values: 0+1x30 30x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: [{labels: '{alertname="EbpfProxyNotScraped"}', value: 1}]}
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="EbpfProxyNotScraped"}', value: 1}
          - {labels: '{alertname="EbpfProxyPodsUnavailable"}', value: 1}

  - name: each fault, on a node of its name
    interval: 1m
    input_series:
      - {series: ebpf_proxy_build_info, values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="not_synced", reason="not_synced"}', values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="api_server_lost", reason="api_server_lost"}', values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="changes_waiting", reason="changes_waiting"}', values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="programs_missing", reason="programs_missing"}', values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="nftables_table_missing", reason="nftables_table_missing"}', values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="forwarding_off", reason="forwarding_off"}', values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="kube_proxy_rules", reason="kube_proxy_rules"}', values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="draining", reason="draining"}', values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="conntrack_full", reason="conntrack_full"}', values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="table_full", reason="table_full"}', values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="out_of_memory", reason="out_of_memory"}', values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="write_failed", reason="write_failed"}', values: 1x10}
      - {series: 'ebpf_proxy_fault{instance="unreadable", reason="unreadable"}', values: 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="EbpfProxyNotSynced", instance="not_synced"}', value: 1}
          - {labels: '{alertname="EbpfProxyApiServerLost", instance="api_server_lost"}', value: 1}
          - {labels: '{alertname="EbpfProxyNotApplyingChanges", instance="changes_waiting"}', value: 1}
          - {labels: '{alertname="EbpfProxyProgramsMissing", instance="programs_missing"}', value: 1}
          - {labels: '{alertname="EbpfProxyNftablesTableMissing", instance="nftables_table_missing"}', value: 1}
          - {labels: '{alertname="EbpfProxyForwardingOff", instance="forwarding_off"}', value: 1}
          - {labels: '{alertname="EbpfProxyKubeProxyIsBack", instance="kube_proxy_rules"}', value: 1}
          - {labels: '{alertname="EbpfProxyDraining", instance="draining"}', value: 1}
          - {labels: '{alertname="EbpfProxyConntrackFull", instance="conntrack_full"}', value: 1}
          - {labels: '{alertname="EbpfProxyTableFull", instance="table_full"}', value: 1}
          - {labels: '{alertname="EbpfProxyOutOfMemory", instance="out_of_memory"}', value: 1}
          - {labels: '{alertname="EbpfProxyWritesFailing", instance="write_failed"}', value: 1}
          - {labels: '{alertname="EbpfProxyStateUnreadable", instance="unreadable"}', value: 1}

  - name: counters and levels
    interval: 1m
    input_series:
      - {series: ebpf_proxy_build_info, values: 1x40}
      # One alert for this node, the one that names the map.
      - {series: 'ebpf_proxy_map_full_total{instance="a"}', values: 0+1x40}
      - {series: 'ebpf_proxy_fault{instance="a", reason="table_full"}', values: 1x40}
      - {series: 'ebpf_proxy_map_entries{instance="b"}', values: 81x40}
      - {series: 'ebpf_proxy_map_capacity{instance="b"}', values: 100x40}
      - {series: 'ebpf_proxy_drops_total{instance="c", reason="flow_table_full"}', values: 0+1x40}
      - {series: 'ebpf_proxy_flow_fallbacks_total{instance="d"}', values: 0+1x40}
      - {series: 'ebpf_proxy_drops_total{instance="e", reason="ports_exhausted"}', values: 0+1x40}
      - {series: 'ebpf_proxy_drift_repairs_total{instance="f"}', values: 0+1x40}
      - {series: 'ebpf_proxy_problems{instance="g", reason="InvalidAnnotation"}', values: 1x40}
      - {series: 'ebpf_proxy_drops_total{instance="h", reason="no_endpoints"}', values: 0+1x40}
      - {series: 'ebpf_proxy_flow_fallbacks_total{instance="i", reason="possible_clash"}', values: 0+1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="EbpfProxyMapFull", instance="a"}', value: 1}
          - {labels: '{alertname="EbpfProxyMapNearlyFull", instance="b"}', value: 1}
          - {labels: '{alertname="EbpfProxyFlowTableFull", instance="c"}', value: 1}
          - {labels: '{alertname="EbpfProxyFlowsLeftToNetfilter", instance="d"}', value: 1}
          - {labels: '{alertname="EbpfProxySourcePortsExhausted", instance="e"}', value: 1}
          - {labels: '{alertname="EbpfProxyDrift", instance="f"}', value: 1}
          - {labels: '{alertname="EbpfProxyProblems"}', value: 1}
