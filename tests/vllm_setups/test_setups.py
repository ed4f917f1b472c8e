"""Real vLLM in other setups. Each starts workers of its own, which takes too long for CI."""

import asyncio

from tests.real_vllm.test_routing import (
    BLOCK,
    ask,
    cached,
    conversation,
    nothing_pinned,
    read,
    since,
    sources,
)
from tests.real_vllm.workers import Worker, running
from tests.support.stage import until


async def test_nixl_push(stage, tmp_path):
    with running(
        tmp_path, *(Worker(role, connector="NixlPushConnector") for role in ("kv_producer", "kv_consumer"))
    ) as pair:
        router = await stage.router(prefill=pair[:1], decode=pair[1:], kv_connector="nixl_push")
        for seed in (50, 51):  # one leg after the other, then side by side
            before, messages = await sources(pair[1]), conversation(seed, 150)
            text, usage = await ask(router.url, messages, max_tokens=4)
            assert await since(before, pair[1]) == [0, 0, usage.prompt_tokens]
            assert text == (await ask(pair[0].url, messages, max_tokens=4))[0]
        assert router.workers[0].transfers.coordinates
        await until(lambda: nothing_pinned(pair))
        await router.stop()


async def test_a_shared_store(stage, tmp_path):
    options = {"connector": "ExampleConnector", "extra": {"shared_storage_path": str(tmp_path / "store")}}
    with running(tmp_path, *(Worker("kv_both", **options) for _ in range(2))) as pair:
        router = await stage.router(prefill=pair[:1], decode=pair[1:], kv_connector="shared_store")
        text, usage = await ask(router.url, messages := conversation(52, 150), max_tokens=4)
        assert (await sources(pair[1]), cached(usage)) == ([usage.prompt_tokens - BLOCK, 0, BLOCK], 0)
        assert text == (await ask(pair[0].url, messages, max_tokens=4))[0]
        await router.stop()


async def test_data_parallel_ranks(stage, tmp_path):
    with running(tmp_path, Worker(args=["--data-parallel-size", "2"])) as (worker,):
        router = await stage.router(worker, policy="cache_aware")
        await until(lambda: [rank.healthy for rank in router.workers] == [True, True])
        chats = [conversation(seed, 150) for seed in (53, 54)]
        await asyncio.gather(*(ask(router.url, each, max_tokens=2) for each in chats))
        assert [cached((await ask(router.url, each, max_tokens=2))[1]) for each in chats] == [BLOCK, BLOCK]
        for rank in router.workers:
            assert (
                await read(worker.url, "vllm:prefix_cache_hits_total", engine=str(rank.data_parallel.rank))
                == BLOCK
            )
            assert (rank.audit.predicted_tokens, rank.cache.sizes()["gpu"]) == (BLOCK, 1)
        await router.stop()
