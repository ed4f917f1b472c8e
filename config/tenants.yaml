# Two tenants. With client_keys set, no request passes without one, and tenants share no cache.
# The router refuses the keys below: make your own with `openssl rand -hex 24`.
worker_urls: [http://127.0.0.1:8001, http://127.0.0.1:8002]
api_key: change-me-to-the-workers-key
slo_classes:
  interactive: {ttft_ms: 1000, tpot_ms: 40}
  batch: {ttft_ms: 120000, tpot_ms: 200, priority: -1}
client_keys:
  - {key: change-me-1, tenant: shop, slo_class: interactive, requests_per_second: 50}
  - {key: change-me-2, tenant: research, slo_class: batch, max_concurrent_requests: 200}
