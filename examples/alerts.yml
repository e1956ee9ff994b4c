# Alert rules for gradward.live.Prometheus. List this file under rule_files in prometheus.yml.
#
# Every machine of a job serves the same figures, so the rules merge the instances. Give each training job
# its own `job` label. A job that ends takes its metrics with it: to hear of the event that ended it, add a
# Webhook or a Syslog.
groups:
  - name: gradward
    rules:
      - alert: GradwardWorkerNamed
        expr: max without (instance) (gradward_worker_named) > 0
        labels:
          severity: warning
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.job }} was named, for a fault or an attack. See gradward report."

      - alert: GradwardToleranceSpent
        expr: min without (instance) (gradward_tolerance_left == 0 and gradward_named_workers > 0)
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }} withstands no further bad worker. Repair or replace the named ones."

      - alert: GradwardNotProtecting
        expr: max without (instance) (gradward_tolerance) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} withstands no bad worker. See mode and rule in gradward_info."

      - alert: GradwardWorkerOftenLeftOut
        expr: |
          max without (instance) (
            rate(gradward_worker_left_out_total[10m]) / ignoring (worker) group_left rate(gradward_steps_total[10m]) > 0.2
              unless gradward_worker_named
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.job }} is not named, but misses over a fifth of the steps."

      - alert: GradwardBadGradient
        expr: max without (instance) (increase(gradward_events_total{kind=~"outlier|not_finite"}[30m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "A worker of {{ $labels.job }} sent a bad gradient ({{ $labels.kind }}). Check its hardware and data."

      - alert: GradwardUnchecked
        expr: |
          max without (instance) (
            gradward_events_total{kind=~"bypassed|uncovered|no_optimizer|backward_collective|few_groups"}
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "Some gradients of {{ $labels.job }} were not checked: {{ $labels.kind }}."

      - alert: GradwardAuditLogTruncated
        expr: max without (instance) (increase(gradward_events_total{kind="log_truncated"}[30m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The audit log of {{ $labels.job }} was truncated, deleted or replaced."

      - alert: GradwardStalled
        expr: time() - max without (instance) (gradward_last_step_timestamp_seconds) > 900
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} has taken no step for 15 minutes."

      - alert: GradwardRankMissing
        expr: max without (instance) (increase(gradward_events_total{kind=~"late|lost"}[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "A rank of {{ $labels.job }} is {{ $labels.kind }}. The job's log says which."

      - alert: GradwardModelAlarm
        expr: |
          max without (instance) (
            increase(gradward_events_total{kind=~"loss_spike|loss_plateau|metric_drop|metric_plateau|diverged"}[30m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "The model of {{ $labels.job }} may be hurt: {{ $labels.kind }}."

      - alert: GradwardRollback
        expr: max without (instance) (increase(gradward_events_total{kind=~"rolled_back|no_snapshot"}[30m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} had a named worker's steps to undo: {{ $labels.kind }}."

      - alert: GradwardAuditLogFailing
        expr: max without (instance) (gradward_audit_log_failing) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }} cannot write its audit log. Look for a full disk."

      - alert: GradwardEventsDropped
        expr: sum without (instance) (increase(gradward_dropped_events_total[30m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.receiver }} of {{ $labels.job }} misses events."
