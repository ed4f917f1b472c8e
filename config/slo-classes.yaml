# Two kinds of traffic on workers that take either duty (started as kv_consumer with NIXL, or kv_both with Mooncake).
workers:
  - {url: "http://127.0.0.1:8001", role: any}
  - {url: "http://127.0.0.1:8002", role: any}
  - {url: "http://127.0.0.1:8003", role: any}
# For requests that name no class.
slo_ttft_ms: 3000
slo_tpot_ms: 50
slo_classes:
  # A request picks one with the header X-SLO-Class.
  interactive: {ttft_ms: 500, ttft_ms_per_token: 0.1, itl_ms: 100, priority: 1}
  batch: {ttft_ms: 120000, tpot_ms: 200, priority: -1}
