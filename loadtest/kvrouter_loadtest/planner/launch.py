"""The commands that start a planned fleet."""

import json
import shlex

from kvrouter_loadtest.bench.router_process import slo_flags
from kvrouter_loadtest.reports.measures import Slo
from kvrouter_loadtest.simulator import Fleet

_EVENTS = {
    "enable_kv_cache_events": True,
    "publisher": "zmq",
    "endpoint": "tcp://*:5557",
    "replay_endpoint": "tcp://*:5558",
}


def launch_commands(fleet: Fleet, slo: Slo, block_size: int | None) -> dict[str, str]:
    """By where each runs. Host names are placeholders."""
    engine = fleet.engine
    vllm = ["vllm", "serve", engine.model.hub_id, "--tensor-parallel-size", str(engine.tensor_parallel_size)]
    vllm += ["--max-num-batched-tokens", str(engine.max_num_batched_tokens)]
    vllm += ["--max-num-seqs", str(engine.max_num_seqs)]
    if block_size:
        vllm += ["--block-size", str(block_size)]
    if drafter := engine.speculative_config:
        # Without the synthetic acceptance, which would make a real worker accept wrong tokens.
        keys = {
            "method": drafter.method,
            "model": drafter.model,
            "num_speculative_tokens": drafter.num_speculative_tokens,
        }
        vllm += ["--speculative-config", _json({key: value for key, value in keys.items() if value})]
    vllm += ["--enable-prompt-tokens-details", "--kv-events-config", _json(_EVENTS)]
    commands = {}
    router = "kvrouter serve"
    if fleet.always_split:
        router += " --vllm-pd-disaggregation"
    for name, flag, count, kv_role in (
        ("worker", "--worker-urls", fleet.workers, None),
        ("prefill", "--prefill", fleet.prefill, "kv_producer"),
        ("decode", "--decode", fleet.decode, "kv_consumer"),
    ):
        if not count:
            continue
        hosts = f"{name}-{{1..{count}}}" if count > 1 else f"{name}-1"
        command = shlex.join(vllm)
        if kv_role:
            transfer = shlex.quote(_json({"kv_connector": "NixlConnector", "kv_role": kv_role}))
            command = f"VLLM_NIXL_SIDE_CHANNEL_HOST=$(hostname) {command} --kv-transfer-config {transfer}"
        commands[hosts] = command
        router += f" {flag} http://{hosts}:8000"
    return {**commands, "router": " ".join([router, *slo_flags(slo)])}


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
