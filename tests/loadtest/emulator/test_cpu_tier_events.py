"""The emulator's CPU tier, as a router sees it."""

import msgspec
import pytest

from kvrouter_loadtest.emulator import MODEL_NAME, emulated_fleet
from kvrouter_loadtest.engine import LLAMA_3_1_8B, EngineConfig
from tests.support.stage import metric, prompt_of, until

TOKEN_KV_BYTES = LLAMA_3_1_8B.kv_bytes_per_token


def config(gpu_tokens, cpu_tokens):
    return EngineConfig(
        block_size=16, cache_tokens=gpu_tokens, kv_offloading_size=cpu_tokens * TOKEN_KV_BYTES / 2**30
    )


def words(start, count):
    return list(range(1000 + start, 1000 + start + count))


async def serve_directly(router, worker, prompt):
    reply = await router.post(f"{worker.url}/v1/completions", json={"prompt": prompt, "max_tokens": 1})
    reply.raise_for_status()


@pytest.mark.parametrize("encoding", ["map", "array"])
@pytest.mark.parametrize("self_describing", [False, True])
async def test_the_tiers_events_have_vllms_shapes(stage, encoding, self_describing):
    fleet = await stage.stack.enter_async_context(
        emulated_fleet(1, config(256, 32), events=encoding, self_describing=self_describing, speed=10)
    )
    router = await stage.router(*fleet.workers)
    (worker,) = fleet.workers
    await serve_directly(router, worker, words(0, 40))
    await serve_directly(router, worker, words(100, 40))
    first, second = (msgspec.msgpack.decode(payload)[1] for _, payload in worker.publisher.recent)
    if encoding == "map":
        assert first[1]["medium"] == second[1]["medium"] == "CPU"
        first, second = ([list(event.values()) for event in batch] for batch in (first, second))

    on_gpu, *offloaded = first
    head, tail = on_gpu[1]
    expected = [["BlockStored", [block], None, [], 0, None, "CPU", None, None, 0] for block in (head, tail)]
    if self_describing:
        expected = [
            ["BlockStored", [head], None, words(0, 16), 16, None, "CPU", None, None, 0, "full_attention"],
            ["BlockStored", [tail], head, words(16, 16), 16, None, "CPU", None, None, 0, "full_attention"],
        ]
    assert offloaded == expected
    assert second[1] == ["BlockRemoved", [tail, head], "CPU", 0]


@pytest.mark.parametrize(("encoding", "self_describing"), [("map", False), ("array", False), ("map", True)])
async def test_an_evicted_conversation_goes_back_to_the_tier_that_has_it(stage, encoding, self_describing):
    fleet = await stage.stack.enter_async_context(
        emulated_fleet(4, config(4096, 16384), events=encoding, self_describing=self_describing)
    )
    router = await stage.router(*fleet.workers)
    (await router.complete(words(0, 3200), model=MODEL_NAME, max_tokens=1)).raise_for_status()
    (number,) = [n for n, worker in enumerate(fleet.workers) if worker.engine.counters.computed_tokens]
    holder = fleet.workers[number]
    await serve_directly(router, holder, words(1, 4090))
    next_turn = words(0, 3300)
    view = router.workers[number]
    await until(lambda: view.cache.match(prompt_of(next_turn)).cpu == 3200)
    # A report from the time of that request would make the worker seem busy.
    await until(lambda: not view.in_flight and view.free_kv_tokens == 4096)

    reply = await router.complete(next_turn, model=MODEL_NAME, max_tokens=1)
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 3200
    page = (await router.get(f"{holder.url}/metrics")).text
    assert metric(page, "vllm:prompt_tokens_by_source_total", source="external_kv_transfer") == 3200
    assert metric(page, "vllm:external_prefix_cache_hits_total") == 3200
    assert metric(page, "vllm:external_prefix_cache_queries_total") == 3200 + 4090 + 3300
    assert metric(page, "vllm:prefix_cache_hits_total") == 0
    assert metric(page, "vllm:kv_offload_load_bytes_total") == 3200 * TOKEN_KV_BYTES
    assert metric(page, "vllm:kv_offload_load_time_total") > 0
    assert metric(page, "vllm:kv_offload_store_bytes_total") == (4080 + 3296) * TOKEN_KV_BYTES
    assert metric(page, "vllm:cache_config_info", kv_offloading_size="2.0") == 1
