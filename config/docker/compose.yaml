# Two workers on one GPU each, Redis and the router: docker compose -f config/docker/compose.yaml up
# It starts only with KVROUTER_API_KEY and KVROUTER_ADMIN_KEY set: docs/deploying.md shows how.
# The workers and Redis publish no port, since KV events carry prompts' token ids.
x-worker: &worker
  image: vllm/vllm-openai
  ipc: host
  environment: [HF_TOKEN]
  command:
    - Qwen/Qwen3-8B
    - --enable-prompt-tokens-details
    - --kv-events-config
    - '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'

services:
  worker-0:
    <<: *worker
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}
  worker-1:
    <<: *worker
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}}
  redis:
    image: redis:7
  kvrouter:
    build: {context: ../.., dockerfile: config/docker/Dockerfile}
    command: >-
      serve --host 0.0.0.0 --prometheus-host 0.0.0.0
      --worker-urls http://worker-0:8000 http://worker-1:8000
      --redis-url redis://redis:6379 --slo-ttft-ms 3000 --slo-tpot-ms 50
    environment:
      - KVROUTER_API_KEY=${KVROUTER_API_KEY:?set it to the key that clients must send}
      - KVROUTER_ADMIN_KEY=${KVROUTER_ADMIN_KEY:?set it to the key that operators must send}
      - HF_TOKEN
    ports: ["127.0.0.1:30000:30000", "127.0.0.1:29000:29000"]
    stop_grace_period: 190s
