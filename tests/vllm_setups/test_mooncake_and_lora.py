"""Two real workers with Mooncake over TCP and a LoRA adapter. They are shared, as each is slow to start."""

import json
import random
import struct
from array import array
from pathlib import Path

import pytest

from tests.real_vllm.test_routing import BLOCK, ask, conversation, nothing_pinned, since, sources
from tests.real_vllm.workers import MODEL, Worker, required_path, running
from tests.support.ports import free_port
from tests.support.stage import CHAT, COMPLETIONS, until

ADAPTER = "noise"
RANK = 8
LAYERS = 30
HIDDEN_SIZE = 576
END_OF_TEXT = 2
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"


class MooncakeWorker(Worker):
    def __init__(self, adapter):
        self.bootstrap_port = free_port()
        mooncake = required_path("KVROUTER_MOONCAKE", "a folder that has Mooncake's transfer engine")
        super().__init__(
            "kv_both",
            ["--enable-lora", "--max-lora-rank", str(RANK), "--lora-modules", f"{ADAPTER}={adapter}"],
            connector="MooncakeConnector",
            extra={"mooncake_protocol": "tcp"},
            environment={
                "PYTHONPATH": f"{mooncake}:{Path(__file__).parent}",
                "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(self.bootstrap_port),
            },
        )
        self._transfer["kv_connector_module_path"] = "mooncake_on_cpu"


def write_adapter(folder):
    """Random weights, large enough to change the answer, in the safetensors format."""
    chance = random.Random(0)
    header = {}
    weights = b""
    for layer in range(LAYERS):
        for half, shape in (("A", [RANK, HIDDEN_SIZE]), ("B", [HIDDEN_SIZE, RANK])):
            start = len(weights)
            weights += array("f", (chance.gauss(0, 0.2) for _ in range(RANK * HIDDEN_SIZE))).tobytes()
            name = f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{half}.weight"
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(weights)]}
    head = json.dumps(header).encode()
    head += b" " * (-len(head) % 8)
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(head)) + head + weights)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    adapter = tmp_path_factory.mktemp("adapter")
    write_adapter(adapter)
    with running(tmp_path_factory.mktemp("vllm"), MooncakeWorker(adapter), MooncakeWorker(adapter)) as both:
        yield both


async def split_router(stage, prefiller, decoder):
    workers = [
        {"url": prefiller.url, "role": "prefill", "bootstrap_port": prefiller.bootstrap_port},
        {"url": decoder.url, "role": "decode"},
    ]
    router = await stage.router(workers=workers, kv_connector="mooncake", vllm_pd_disaggregation=True)
    router.http.timeout = 120
    return router


async def check_clean_end(router, pair):
    assert await router.metric("kvrouter_retries_total") == 0
    await until(lambda: nothing_pinned(pair), 60)  # Mooncake itself would free blocks only after 480 s
    await router.stop()


@pytest.mark.parametrize("first", [0, 1])
async def test_mooncake_moves_the_kv_either_way(stage, pair, first):
    prefiller = pair[first]
    decoder = pair[1 - first]
    router = await split_router(stage, prefiller, decoder)
    messages = conversation(60 + first, 150)
    before = await sources(decoder)
    text, usage = await ask(router.url, messages, max_tokens=4)
    assert await since(before, decoder) == [0, 0, usage.prompt_tokens]
    alone, _ = await ask(prefiller.url, messages, max_tokens=4)
    assert text == alone
    await check_clean_end(router, pair)


# Messages has no logit_bias. But after some empty answers, the model gives another.
HUSH = {"role": "user", "content": "Hush."}
HUSHED = [HUSH, {"role": "assistant", "content": ""}] * 6 + [HUSH]
FORCED_END = {"logit_bias": {END_OF_TEXT: 100}, "max_tokens": 8}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": conversation(62, 10), **FORCED_END}),
        (COMPLETIONS, {"prompt": "Once upon a time", **FORCED_END}),
        (RESPONSES, {"input": "Say hello.", "logit_bias": {END_OF_TEXT: 100}, "max_output_tokens": 8}),
    ],
)
async def test_an_end_of_text_as_the_first_token_still_moves_the_kv(stage, pair, path, fields):
    router = await split_router(stage, *pair)
    before = await sources(pair[1])
    reply = await router.post(path, json={"model": MODEL, **fields})
    usage = reply.json()["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) == 1
    computed, _, transferred = await since(before, pair[1])
    assert computed == 0 < transferred
    await check_clean_end(router, pair)


async def test_a_message_gets_its_kv_unless_its_first_token_ends_it(stage, pair):
    router = await split_router(stage, *pair)
    request = {"model": MODEL, "max_tokens": 4, "temperature": 0}
    before = await sources(pair[1])
    await router.post(MESSAGES, json=request | {"messages": conversation(63, 10)})
    computed, _, transferred = await since(before, pair[1])
    assert computed == 0 < transferred

    before = await sources(pair[1])
    reply = await router.post(MESSAGES, json=request | {"messages": HUSHED})
    message = reply.json()
    assert message["stop_reason"] == "end_turn"
    assert message["usage"]["output_tokens"] == 1
    computed, _, transferred = await since(before, pair[1])
    assert transferred == 0 < computed
    await check_clean_end(router, pair)


async def greedy_reply(router, url, model, messages):
    request = {"model": model, "messages": messages, "max_tokens": 4, "temperature": 0}
    reply = await router.post(url + CHAT, json=request, timeout=120)
    return reply.raise_for_status()


def text_of(reply):
    return reply.json()["choices"][0]["message"]["content"]


def hit_of(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_an_adapters_cache_is_indexed_apart_from_its_base_models(stage, pair):
    router = await stage.router(pair[0])
    (worker,) = router.workers
    messages = conversation(64, 150)
    texts = []
    for model in (MODEL, ADAPTER):
        stored = worker.cache.counts["stored"]
        predicted = worker.audit.predicted_tokens
        cold = await greedy_reply(router, router.url, model, messages)
        assert hit_of(cold) == 0
        await until(lambda: worker.cache.counts["stored"] > stored)  # noqa: B023
        warm = await greedy_reply(router, router.url, model, messages)
        assert hit_of(warm) == BLOCK
        assert worker.audit.predicted_tokens - predicted == BLOCK
        texts.append(text_of(warm))
    assert texts[0] != texts[1]
    await router.stop()


async def test_an_adapters_request_is_split(stage, pair):
    router = await split_router(stage, *pair)
    messages = conversation(65, 150)
    before = await sources(pair[1])
    split = await greedy_reply(router, router.url, ADAPTER, messages)
    assert await since(before, pair[1]) == [0, 0, split.json()["usage"]["prompt_tokens"]]
    assert text_of(split) == text_of(await greedy_reply(router, pair[0].url, ADAPTER, messages))
    await check_clean_end(router, pair)
