"""CPU time per request and per streamed chunk, kvrouter beside vllm-router. Linux only."""
