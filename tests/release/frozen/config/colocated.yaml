# Workers that both prefill and decode. Use it with: kvrouter serve --config config/colocated.yaml
# Every flag is a key here, with underscores for dashes.
worker_urls:
  - http://127.0.0.1:8001
  - http://127.0.0.1:8002
redis_url: redis://127.0.0.1:6379/0
slo_ttft_ms: 2000
slo_tpot_ms: 50
