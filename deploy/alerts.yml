# Prometheus alerts for the gateway. Add this file to `rule_files`, and scrape /metrics on the admin
# address under the job name `reachgate`. docs/reference/telemetry.md describes the metrics.
groups:
  - name: reachgate
    rules:
      - alert: ReachgateNotReady
        expr: reachgate_ready == 0 or up{job="reachgate"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is down or cannot serve calls. Its /readyz gives the reason."

      # Owned ids and the other kinds that are left out here fill up in ordinary use, and the gateway then
      # forgets the oldest.
      - alert: ReachgateLimitNear
        expr: >-
          reachgate_limit_used{kind=~"entries|unfinished tasks|open calls|requests for approval|processes"}
          / reachgate_limit_max >= 0.75
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "limits.{{ $labels.limit }} is {{ $value | humanizePercentage }} used: {{ $labels.kind }} {{ $labels.agent }} {{ $labels.rule }}"

      # One caller's requests to one upstream are refused from about 70% of these limits on.
      - alert: ReachgateShareNear
        expr: reachgate_limit_used{limit=~"connections|body_memory|reply_memory"} / reachgate_limit_max >= 0.5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "limits.{{ $labels.limit }} is {{ $value | humanizePercentage }} used on {{ $labels.instance }}."

      - alert: ReachgateDiskFilling
        expr: >-
          reachgate_disk_free_bytes < 256 * 1024 * 1024
          or predict_linear(reachgate_disk_free_bytes[6h], 24 * 3600) < 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} is nearly full, or will be within a day. Calls are then refused."

      - alert: ReachgateRefusingForCapacity
        expr: sum by (instance) (rate(reachgate_decisions_total{code="UNAVAILABLE"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses calls with UNAVAILABLE. `reachgate audit log --decision deny` finds them."
