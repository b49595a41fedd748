# promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]

tests:
  - name: a finding alerts at once, with its page, unless it was injected, is only info or follows from another
    interval: 1m
    input_series:
      - series: h2scope_incidents_active{instance="a", listener="etcd", kind="no-leader", severity="error", injected="false"}
        values: _ 1 0 0 0 0
      - series: h2scope_findings_active{instance="a", listener="etcd", kind="lease-lost", severity="error", injected="false"}
        values: 1x5
      - series: h2scope_findings_active{instance="a", listener="etcd", kind="failing-calls", severity="warning", injected="false"}
        values: 1x5
      - series: h2scope_incidents_active{instance="a", listener="etcd", kind="lease-at-risk", severity="warning", injected="false"}
        values: _ 1 0 0 0 0
      - series: h2scope_incidents_active{instance="a", listener="etcd", kind="lease-lost", severity="error", injected="true"}
        values: 1x5
      - series: h2scope_incidents_active{instance="a", listener="etcd", kind="flow-stall", severity="warning", injected="true"}
        values: 1x5
      - series: h2scope_incidents_active{instance="a", listener="etcd", kind="not-inspected", severity="info", injected="false"}
        values: 1x5
    alert_rule_test:
      - alertname: H2scopeError
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, listener: etcd, kind: no-leader, injected: "false"}
            exp_annotations:
              summary: h2scope found no-leader on listener etcd of a.
              runbook: docs/findings.md#no-leader
      - alertname: H2scopeWarning
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, listener: etcd, kind: lease-at-risk, injected: "false"}
            exp_annotations:
              summary: h2scope found lease-at-risk on listener etcd of a.
              runbook: docs/findings.md#lease-at-risk
      - {alertname: H2scopeError, eval_time: 5m}
      - {alertname: H2scopeWarning, eval_time: 5m}

  - name: the first real reset alerts, but not a routine one, an injected one or one that follows a fault
    interval: 1m
    input_series:
      - series: h2scope_rst_stream_total{instance="real", listener="etcd", from="upstream", code="STREAM_CLOSED", routine="false"}
        values: 0x18 1 1
      - series: h2scope_faults_total{instance="real", rule="long-ago", fault="delay"}
        values: 3x20
      - series: h2scope_rst_stream_total{instance="routine", listener="etcd", from="upstream", code="NO_ERROR", routine="true"}
        values: 0+9x20
      - series: h2scope_rst_stream_total{instance="injected", listener="etcd", from="proxy", code="CANCEL", routine="false"}
        values: 0+9x20
      - series: h2scope_rst_stream_total{instance="first-fault", listener="etcd", from="upstream", code="CANCEL", routine="false"}
        values: 0x18 1 1
      - series: h2scope_faults_total{instance="first-fault", rule="slow", fault="delay"}
        values: _x19 1 1
      - series: h2scope_rst_stream_total{instance="later-fault", listener="etcd", from="upstream", code="CANCEL", routine="false"}
        values: 0x18 1 1
      - series: h2scope_faults_total{instance="later-fault", rule="slow", fault="delay"}
        values: 1x18 2 2
    alert_rule_test:
      - alertname: H2scopeUpstreamResets
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info, instance: real, listener: etcd, code: STREAM_CLOSED}
            exp_annotations:
              summary: The upstream of etcd on real reset calls with STREAM_CLOSED.
              runbook: docs/findings.md#failing-calls

  - name: a certificate alerts in its last week
    interval: 1m
    input_series:
      - series: h2scope_certificate_expiry_timestamp_seconds{instance="a", listener="etcd", role="listener"}
        values: 604920x5
    alert_rule_test:
      - {alertname: H2scopeCertificateExpiring, eval_time: 1m}
      - alertname: H2scopeCertificateExpiring
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, listener: etcd, role: listener}
            exp_annotations:
              summary: The listener certificate of etcd on a has under a week left.
              runbook: docs/findings.md#cert-expired

  - name: trouble in the proxy itself alerts, and a healthy one beside it does not
    interval: 1m
    input_series:
      - {series: 'up{job="h2scope", instance="a"}', values: 0x10}
      - {series: 'up{job="h2scope", instance="healthy"}', values: 1x10}
      - {series: 'h2scope_loop_lag_seconds_bucket{instance="a", le="0.1"}', values: 0+400x10}
      - {series: 'h2scope_loop_lag_seconds_count{instance="a"}', values: 0+500x10}
      - {series: 'h2scope_loop_lag_seconds_bucket{instance="healthy", le="0.1"}', values: 0+599x10}
      - {series: 'h2scope_loop_lag_seconds_count{instance="healthy"}', values: 0+600x10}
      - {series: 'h2scope_log_dropped_total{instance="a", sink="stdout"}', values: 0x9 70}
      - {series: 'h2scope_log_dropped_total{instance="healthy", sink="stdout"}', values: 0x10}
      - {series: 'h2scope_internal_errors_total{instance="a"}', values: 0x9 1}
      - {series: 'h2scope_internal_errors_total{instance="healthy"}', values: 0x10}
    alert_rule_test:
      - alertname: H2scopeDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: h2scope, instance: a}
            exp_annotations:
              summary: h2scope on a does not answer. Its clients may have no way to their server.
              runbook: docs/deploy.md#taking-it-out-again
      - alertname: H2scopeLagging
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: h2scope on a often keeps traffic waiting for over 100 ms. Give it more CPU.
              runbook: docs/deploy.md#alerts-and-dashboard
      - alertname: H2scopeLogDropped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, sink: stdout}
            exp_annotations:
              summary: h2scope on a could not write events to stdout. Traffic is not affected.
              runbook: docs/deploy.md#alerts-and-dashboard
      - alertname: H2scopeInternalError
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: h2scope on a caught a bug of its own. See the internal_error event in its log.
              runbook: docs/deploy.md#alerts-and-dashboard
