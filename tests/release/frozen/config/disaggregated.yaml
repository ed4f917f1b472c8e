# One prefiller (kv_producer) and two decoders (kv_consumer), all started with the NixlConnector.
prefill:
  - http://127.0.0.1:8001
decode:
  - http://127.0.0.1:8002
  - http://127.0.0.1:8003
# true splits every request that can be split; false lets the policy split those for which it pays.
vllm_pd_disaggregation: false
redis_url: redis://127.0.0.1:6379/0
slo_ttft_ms: 2000
slo_tpot_ms: 50
