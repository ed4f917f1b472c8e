# Two models behind one router, with what the workers cannot report themselves.
workers:
  - url: http://127.0.0.1:8001
  - url: http://127.0.0.1:8002
    role: colocated  # or prefill, decode or any
    # vLLM before 0.32 does not say where it publishes its events.
    kv_events:
      endpoint: tcp://127.0.0.1:5557
      replay_endpoint: tcp://127.0.0.1:5558
models:
  # By served name. Each value must equal what that model's workers were started with.
  qwen:
    tokenizer: Qwen/Qwen3-8B
    chat_template_kwargs:
      enable_thinking: false
  llama:
    tokenizer: /models/llama-3.1-8b
    # chat_template: /models/tool_chat_template_llama3.1_json.jinja
