# `runbook` is a path in h2scope's repository. Put the address of your copy in front of it.
groups:
  - name: h2scope-traffic
    rules:
      - alert: H2scopeError
        # Looks back, so that a finding that soon resolves still gets sent. One incident pages once: what follows from
        # a finding that is at least as grave is left out of this metric.
        expr: max_over_time(h2scope_incidents_active{severity="error", injected="false"}[2m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "h2scope found {{ $labels.kind }} on listener {{ $labels.listener }} of {{ $labels.instance }}."
          runbook: "docs/findings.md#{{ $labels.kind }}"

      - alert: H2scopeWarning
        expr: max_over_time(h2scope_incidents_active{severity="warning", injected="false"}[2m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "h2scope found {{ $labels.kind }} on listener {{ $labels.listener }} of {{ $labels.instance }}."
          runbook: "docs/findings.md#{{ $labels.kind }}"

      - alert: H2scopeUpstreamResets
        # Injected frames are from="proxy", but a fault can also provoke a real one, so recent faults silence this.
        expr: |
          sum by (job, instance, listener, code) (
            increase(h2scope_rst_stream_total{from="upstream", routine="false"}[5m])
          ) > 0
          unless on (job, instance) (
            increase(h2scope_faults_total[10m]) > 0
            or (h2scope_faults_total > 0 unless h2scope_faults_total offset 10m)
          )
        labels: {severity: info}
        annotations:
          summary: "The upstream of {{ $labels.listener }} on {{ $labels.instance }} reset calls with {{ $labels.code }}."
          runbook: docs/findings.md#failing-calls

      - alert: H2scopeCertificateExpiring
        expr: h2scope_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} certificate of {{ $labels.listener }} on {{ $labels.instance }} has under a week left."
          runbook: docs/findings.md#cert-expired

  - name: h2scope-itself
    rules:
      - alert: H2scopeDown
        expr: up{job="h2scope"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "h2scope on {{ $labels.instance }} does not answer. Its clients may have no way to their server."
          runbook: docs/deploy.md#taking-it-out-again

      - alert: H2scopeLagging
        expr: |
          sum by (job, instance) (rate(h2scope_loop_lag_seconds_bucket{le="0.1"}[5m]))
          / sum by (job, instance) (rate(h2scope_loop_lag_seconds_count[5m])) < 0.99
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "h2scope on {{ $labels.instance }} often keeps traffic waiting for over 100 ms. Give it more CPU."
          runbook: docs/deploy.md#alerts-and-dashboard

      - alert: H2scopeLogDropped
        expr: increase(h2scope_log_dropped_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "h2scope on {{ $labels.instance }} could not write events to {{ $labels.sink }}. Traffic is not affected."
          runbook: docs/deploy.md#alerts-and-dashboard

      - alert: H2scopeInternalError
        expr: increase(h2scope_internal_errors_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "h2scope on {{ $labels.instance }} caught a bug of its own. See the internal_error event in its log."
          runbook: docs/deploy.md#alerts-and-dashboard
