# Prometheus alerting rules. Name this file under rule_files.
groups:
  - name: kvrouter
    rules:
      - alert: KvrouterMissesItsSlo
        expr: >-
          sum by (model) (rate(kvrouter_requests_total{slo="missed"}[5m]))
          / sum by (model) (rate(kvrouter_requests_total{slo!="none"}[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over a tenth of {{ $labels.model }}'s requests miss their targets or fail."}
      - alert: KvrouterFailsRequests
        expr: sum(rate(kvrouter_requests_total{status=~"5.."}[5m])) / sum(rate(kvrouter_requests_total[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests end in a server error.}
      # Every router has the first series. It has none of the second when discovery lists no worker.
      - alert: KvrouterNoWorkers
        expr: kvrouter_waiting_requests unless on (job, instance) kvrouter_worker_up == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has no worker that takes requests, and answers 503."}
      # Without metrics no other rule can fire.
      - alert: KvrouterNotScraped
        expr: absent(kvrouter_waiting_requests)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No router is scraped. They are down, or Prometheus does not send the admin key."}
      - alert: KvrouterWorkerDown
        expr: max by (worker) (kvrouter_worker_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.worker }} takes no requests. The router's /status gives the cause."}
      - alert: KvrouterRedisDown
        expr: min(kvrouter_redis_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: Replicas cannot share their load or their index.}
      - alert: KvrouterTransfersFail
        expr: max by (worker) (kvrouter_worker_barred_prefillers) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.worker }} cannot read KV from some prefillers. Run kvrouter doctor."}
      - alert: KvrouterIndexDisagrees
        expr: sum by (worker, cause) (increase(kvrouter_index_disagreements_total[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "The index is wrong about {{ $labels.worker }}: {{ $labels.cause }}. Run kvrouter doctor."}
