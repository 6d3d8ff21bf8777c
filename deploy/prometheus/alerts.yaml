# Counters are summed over replicas. Gauges show shared state, so any replica's will do.
groups:
  - name: preheat
    rules:
      - alert: PreheatDown
        expr: absent(preheat_ready == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No preheat daemon is running and able to reach Redis.

      # A daemon counts the slots that it missed while down before its first scrape, so increase() sees no rise.
      - alert: PreheatMissedRun
        expr: >
          sum by (job_name) (
            increase(preheat_missed_slots_total[15m]) > 0
            or (preheat_missed_slots_total > 0 and ignoring (job_name) time() - process_start_time_seconds < 900)
          )
          unless on (job_name) preheat_paused == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} missed a slot or a window. See preheat history."

      - alert: PreheatJobFailing
        expr: max by (job_name) (preheat_consecutive_failures) >= 3 unless on (job_name) preheat_paused == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} keeps failing. See preheat status."

      # The verify before a window, or one in the hour before that, found keys missing.
      - alert: PreheatLowCoverageBeforeWindow
        expr: >
          max by (job_name) (
            preheat_coverage_ratio < 0.99
            and preheat_last_verify_timestamp_seconds > preheat_window_start_timestamp_seconds - preheat_window_lead_seconds - 3600
          )
        labels: {severity: critical}
        annotations:
          summary: "Before its window, {{ $labels.job_name }} was missing keys and was repaired. Is Redis evicting? Run preheat verify."

      # Half of the lead is gone, and no good run has ended since it began.
      - alert: PreheatPreloadLate
        expr: >
          max by (job_name) (
            time() > preheat_window_start_timestamp_seconds - preheat_window_lead_seconds / 2
            unless preheat_last_success_timestamp_seconds >= preheat_window_start_timestamp_seconds - preheat_window_lead_seconds
          )
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} is not yet preloaded for its window. See preheat status."

      # Half of the lead is gone, or the window is open, and no replica finds the job ready.
      # A job is unchecked during the run that follows each switch of its values.
      - alert: PreheatNotReadyForWindow
        expr: >
          max by (job_name) (preheat_readiness{status="ready"}) == 0
          and on (job_name) time() > preheat_window_start_timestamp_seconds - preheat_window_lead_seconds / 2
          unless on (job_name) (preheat_readiness{status="unchecked"} == 1 and on (job_name) preheat_running == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} is not ready for its window. preheat status gives the reason."

      - alert: PreheatQueryCheckFailing
        expr: max by (job_name) (preheat_query_check_failing) == 1 unless on (job_name) preheat_paused == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The query of {{ $labels.job_name }} is invalid, so its next run will fail. Run preheat validate --connect."

      - alert: PreheatSwitchOverdue
        expr: max by (job_name) (preheat_switch_overdue) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} still has the values from before its window's start or end. See preheat status."

      # A switch that completes between two scrapes is never seen as overdue.
      - alert: PreheatSwitchWasLate
        expr: max by (job_name) (preheat_last_switch_delay_seconds > 5 and time() - preheat_last_switch_timestamp_seconds - preheat_last_switch_delay_seconds < 900)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} served outdated values for {{ $value | humanizeDuration }} after its switch was due."

      # Its keys never expire, so nothing else would show their age.
      - alert: PreheatRefreshStale
        expr: >
          max by (job_name) (time() - preheat_next_run_timestamp_seconds) > 600
          and on (job_name) preheat_job_info{kind="refresh"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} is over 10 minutes overdue, so its keys are stale."

      - alert: PreheatFilterNearCapacity
        expr: max by (job_name) (preheat_filter_fill_ratio) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The filter of {{ $labels.job_name }} is over 90% full. Rebuild it more often, or raise capacity."

      - alert: PreheatFollowDown
        expr: max by (job_name) (preheat_follow_up) == 0 unless on (job_name) preheat_paused == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The changes of {{ $labels.job_name }} are not followed, so its keys are stale. preheat status has the error."

      - alert: PreheatFollowBehind
        expr: max by (job_name) (preheat_follow_lag_seconds) > 30
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The keys of {{ $labels.job_name }} are over 30 s behind the database."

      - alert: PreheatFollowReloading
        expr: max by (job_name, reason) (increase(preheat_follow_reloads_total{reason=~"gap|schema"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "The follower of {{ $labels.job_name }} keeps restarting ({{ $labels.reason }}), and reloads the job each time."

      - alert: PreheatCounterStopped
        expr: max by (job_name) (preheat_counter_lost_keys) > 0
        labels: {severity: critical}
        annotations:
          summary: "Redis has lost keys of {{ $labels.job_name }}. Correct the table, then run preheat run {{ $labels.job_name }} --reseed."

      # Raise the threshold for a job whose `every` is over 2 minutes.
      - alert: PreheatCounterBehind
        expr: time() - max by (job_name) (preheat_counter_synced_timestamp_seconds) > 300 unless on (job_name) preheat_paused == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Changes of {{ $labels.job_name }} have not been written back for over 5 minutes. preheat status has the cause."

      - alert: PreheatCounterBacklog
        expr: max by (job_name) (preheat_counter_backlog) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Some counters of {{ $labels.job_name }} cannot be written back. preheat status names their rows."

      # With after_loss: resume, the job continues and nothing else reports the loss.
      - alert: PreheatCounterLostChanges
        expr: time() - max by (job_name) (preheat_counter_loss_end_timestamp_seconds) < 900
        labels: {severity: warning}
        annotations:
          summary: "Changes of {{ $labels.job_name }} may have been lost. preheat status gives the period."

      - alert: PreheatReloadFailed
        expr: preheat_config_last_reload_successful == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The jobs file is invalid, so the old jobs keep running and a restart would fail. Run preheat validate.
