# For promtool test rules. The job "bad" must fire each alert, and "good" none.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'preheat_ready', values: 1x10 0x20}
      - {series: 'preheat_config_last_reload_successful', values: 1x10 0x20}
      - {series: 'preheat_job_info{job_name="bad", kind="refresh"}', values: 1x30}
      - {series: 'preheat_job_info{job_name="good", kind="refresh"}', values: 1x30}
      - {series: 'preheat_missed_slots_total{job_name="bad"}', values: 0x20 1x10}
      - {series: 'preheat_missed_slots_total{job_name="good"}', values: 4x30}
      - {series: 'preheat_missed_slots_total{job_name="paused"}', values: 0+1x30}
      - {series: 'preheat_readiness{job_name="bad", status="ready"}', values: 0x30}
      - {series: 'preheat_readiness{job_name="good", status="ready"}', values: 0x15 1x15}
      - {series: 'preheat_paused{job_name="paused"}', values: 1x30}
      - {series: 'preheat_consecutive_failures{job_name="bad"}', values: 0x20 3x10}
      - {series: 'preheat_consecutive_failures{job_name="good"}', values: 1x30}
      - {series: 'preheat_next_run_timestamp_seconds{job_name="bad"}', values: 300x30}
      - {series: 'preheat_next_run_timestamp_seconds{job_name="good"}', values: 60+60x30}
      - {series: 'preheat_window_start_timestamp_seconds{job_name="bad"}', values: 1800x30}
      - {series: 'preheat_window_start_timestamp_seconds{job_name="good"}', values: 1800x30}
      - {series: 'preheat_window_lead_seconds{job_name="bad"}', values: 900x30}
      - {series: 'preheat_window_lead_seconds{job_name="good"}', values: 900x30}
      - {series: 'preheat_last_success_timestamp_seconds{job_name="bad"}', values: 0x30}
      - {series: 'preheat_last_success_timestamp_seconds{job_name="good"}', values: 0x15 910x15}
      - {series: 'preheat_last_verify_timestamp_seconds{job_name="bad"}', values: _x24 1500x6}
      - {series: 'preheat_last_verify_timestamp_seconds{job_name="good"}', values: _x24 1500x6}
      - {series: 'preheat_coverage_ratio{job_name="bad"}', values: _x24 0.5x6}
      - {series: 'preheat_coverage_ratio{job_name="good"}', values: _x24 1x6}
      - {series: 'preheat_filter_fill_ratio{job_name="bad"}', values: 0.95x30}
      - {series: 'preheat_filter_fill_ratio{job_name="good"}', values: 0.8x30}
      - {series: 'preheat_follow_up{job_name="bad"}', values: 1x20 0x10}
      - {series: 'preheat_follow_up{job_name="good"}', values: 1x30}
      - {series: 'preheat_follow_up{job_name="paused"}', values: 0x30}
      - {series: 'preheat_follow_lag_seconds{job_name="bad"}', values: 0x20 60x10}
      - {series: 'preheat_follow_lag_seconds{job_name="good"}', values: 1x30}
      - {series: 'preheat_follow_reloads_total{job_name="bad", reason="gap"}', values: 0x15 0+1x15}
      - {series: 'preheat_follow_reloads_total{job_name="good", reason="unmapped"}', values: 0+60x30}
      - {series: 'preheat_counter_lost_keys{job_name="bad"}', values: 0x20 2x10}
      - {series: 'preheat_counter_lost_keys{job_name="good"}', values: 0x30}
      - {series: 'preheat_counter_synced_timestamp_seconds{job_name="bad"}', values: 300x30}
      - {series: 'preheat_counter_synced_timestamp_seconds{job_name="good"}', values: 0+60x30}
      - {series: 'preheat_counter_synced_timestamp_seconds{job_name="paused"}', values: 0x30}
      - {series: 'preheat_query_check_failing{job_name="bad"}', values: _x20 1x10}
      - {series: 'preheat_query_check_failing{job_name="paused"}', values: 1x30}
      - {series: 'preheat_switch_overdue{job_name="bad"}', values: _x27 1x3}
      - {series: 'preheat_last_switch_delay_seconds{job_name="bad"}', values: _x20 40x10}
      - {series: 'preheat_last_switch_timestamp_seconds{job_name="bad"}', values: _x20 1140x10}
      - {series: 'preheat_last_switch_delay_seconds{job_name="good"}', values: 0.2x30}
      - {series: 'preheat_last_switch_timestamp_seconds{job_name="good"}', values: 0+60x30}
      - {series: 'preheat_counter_backlog{job_name="bad"}', values: 0x20 2x10}
      - {series: 'preheat_counter_backlog{job_name="good"}', values: 0x26 1x4}
      - {series: 'preheat_counter_loss_end_timestamp_seconds{job_name="bad"}', values: _x20 1200x10}
      - {series: 'preheat_counter_loss_end_timestamp_seconds{job_name="good"}', values: -9000x30}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples: []
      - expr: count by (alertname, job_name) (ALERTS{alertstate="firing"})
        eval_time: 28m
        exp_samples:
          - {labels: '{alertname="PreheatDown"}', value: 1}
          - {labels: '{alertname="PreheatReloadFailed"}', value: 1}
          - {labels: '{alertname="PreheatMissedRun", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatJobFailing", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatLowCoverageBeforeWindow", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatPreloadLate", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatRefreshStale", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatFilterNearCapacity", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatNotReadyForWindow", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatCounterStopped", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatCounterBehind", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatQueryCheckFailing", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatSwitchOverdue", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatSwitchWasLate", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatCounterBacklog", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatCounterLostChanges", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatFollowDown", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatFollowBehind", job_name="bad"}', value: 1}
          - {labels: '{alertname="PreheatFollowReloading", job_name="bad"}', value: 1}

  # Both daemons are down from minute 20 to 40. Their first scrape after that already has the missed slots.
  - interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{instance="a"}', values: -9000x20 _x19 2390x30}
      - {series: 'process_start_time_seconds{instance="b"}', values: -9000x20 _x19 2390x30}
      - {series: 'preheat_missed_slots_total{instance="a", job_name="bad"}', values: 3x20 _x19 3x30}
      - {series: 'preheat_missed_slots_total{instance="b", job_name="good"}', values: 3x20 _x19 0x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="PreheatMissedRun"}', eval_time: 10m, exp_samples: []}
      - expr: count by (job_name) (ALERTS{alertname="PreheatMissedRun", alertstate="firing"})
        eval_time: 41m
        exp_samples: [{labels: '{job_name="bad"}', value: 1}]
      - {expr: 'ALERTS{alertname="PreheatMissedRun"}', eval_time: 60m, exp_samples: []}

  # The run after a switch lasts until minute 10, and the job stays unchecked after it.
  - interval: 1m
    input_series:
      - {series: 'preheat_readiness{job_name="prices", status="ready"}', values: 0x20}
      - {series: 'preheat_readiness{job_name="prices", status="unchecked"}', values: 1x20}
      - {series: 'preheat_running{job_name="prices"}', values: 1x10 0x10}
      - {series: 'preheat_window_start_timestamp_seconds{job_name="prices"}', values: 0x20}
      - {series: 'preheat_window_lead_seconds{job_name="prices"}', values: 60x20}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="PreheatNotReadyForWindow"}', eval_time: 9m, exp_samples: []}
      - expr: count by (job_name) (ALERTS{alertname="PreheatNotReadyForWindow", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{job_name="prices"}', value: 1}]
