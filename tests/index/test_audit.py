"""The index against the workers' own counts: a router process, a real Redis and an emulated worker."""

import asyncio
import random

import pytest

from kvrouter_loadtest.emulator import emulated_fleet
from kvrouter_loadtest.engine import EngineConfig
from kvrouter_loadtest.workloads.workload import WORD_IDS
from tests.support.answers import request_and_answer
from tests.support.stage import CHAT

WRONG_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture
async def worker(stage):
    fleet = emulated_fleet(1, EngineConfig(cache_tokens=64_000), speed=20)
    return (await stage.stack.enter_async_context(fleet)).workers[0]


async def ask(router, seeds):
    for seed in seeds:
        body, _, _ = request_and_answer(random.Random(seed).choices(WORD_IDS, k=500), 8)
        assert (await router.post(CHAT, json=body)).status_code == 200
        await asyncio.sleep(0.01)


async def findings_after(router, traffic, rounds=40):
    for number in range(rounds):
        await ask(router, traffic(number))
        if found := (await router.status())["workers"][0]["index_disagreements"]:
            return found
    return []


def new_prompts(number):
    return range(20 * number, 20 * number + 20)


async def test_a_true_index_is_not_doubted(serve, worker):
    router = await serve([worker])
    assert await findings_after(router, lambda number: range(15 * number, 15 * number + 20), 14) == []


async def test_blocks_that_a_full_cache_evicts_at_once_are_no_sign_of_a_wrong_template(stage, serve):
    fleet = emulated_fleet(1, EngineConfig(cache_tokens=640), speed=5)
    router = await serve((await stage.stack.enter_async_context(fleet)).workers)
    assert await findings_after(router, new_prompts, 10) == []


async def test_a_wrong_template_is_named_and_the_worker_is_asked_for_tokens(serve, worker):
    router = await serve([worker], "--chat-template", WRONG_TEMPLATE)
    (finding,) = await findings_after(router, new_prompts)
    assert "chat template" in finding and "check --chat-template" in router.log
    await ask(router, [-1])
    assert (await router.status())["tokenizers"]["emulated"].startswith("exact: from the workers'")
    assert await router.metric("kvrouter_index_disagreements_total", cause="wrong_tokens") == 1


async def test_events_that_stop_are_named_and_the_cache_is_modelled(serve, worker):
    router = await serve([worker])
    await ask(router, range(-5, 0))
    worker.publisher._socket.unbind(worker.publisher.endpoint)
    worker.publisher._replayer.cancel()
    (finding,) = await findings_after(router, new_prompts)
    assert "events do not arrive" in finding
    assert (await router.status())["workers"][0]["index"].startswith("modelled")


async def test_blocks_whose_removal_was_lost_are_dropped(serve, worker):
    router = await serve([worker])
    await ask(router, range(100))
    # The engine loses its cache, and says nothing.
    cache = worker.engine._scheduler.cache
    cache._blank += len(cache._idle)
    cache._idle.clear()
    (finding,) = await findings_after(router, new_prompts)
    assert "events were lost" in finding
    assert await router.metric("kvrouter_kv_events_total", outcome="resync") == 1
