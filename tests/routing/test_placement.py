"""Where the default policy puts requests, through a running router."""

import asyncio
import threading

import openai
import pytest

from kvrouter import SLO
from kvrouter.prompt.encoder import Encoder
from kvrouter.prompt.reader import PromptReader
from kvrouter_loadtest.emulator import emulated_fleet
from kvrouter_loadtest.engine import EngineConfig
from kvrouter_loadtest.workloads.vocabulary import to_text
from kvrouter_loadtest.workloads.workload import filler
from tests.routing.core import Core
from tests.support.scripted import DONE, stored, token
from tests.support.stage import CHAT, COMPLETIONS, chat, ids, prompt_of, until


async def stalls(exchange):
    await exchange.stall()


async def decodes_forever(exchange):
    exchange.start_stream()
    exchange.write(token())
    await exchange.stall()


async def send_slow(stage, router, workers, path, bodies):
    """Returns how many each worker got, once all are open."""
    before = sum(len(worker.requests) for worker in workers)
    for body in bodies:
        stage.stack.callback(asyncio.create_task(router.post(path, json=body)).cancel)
    await until(lambda: sum(len(worker.requests) for worker in workers) == before + len(bodies))
    return [len(worker.requests) for worker in workers]


def words(seed, count):
    return to_text(filler(seed, count))


async def test_pass_through_routes_are_spread(stage):
    workers = await stage.workers(8, stalls)
    bodies = [{"model": "m", "token_ids": ids(200) + ids(20, seed)} for seed in range(1, 41)]
    counts = await send_slow(stage, await stage.router(*workers), workers, "/inference/v1/generate", bodies)
    assert min(counts) >= 2
    assert max(counts) <= 10


@pytest.mark.parametrize("script", [stalls, decodes_forever])
async def test_a_popular_prefix_spreads_once_waiting_costs_more_than_recomputing(stage, script):
    workers = await stage.workers(4, script, events={})
    router = await stage.router(*workers)
    await workers[0].publisher.publish(stored(ids(2000)))
    await until(lambda: router.credit(ids(2001))[0])
    bodies = [
        {"prompt": ids(2000) + ids(30, seed), "stream": script is decodes_forever} for seed in range(1, 49)
    ]
    assert await send_slow(stage, router, workers, COMPLETIONS, bodies[:2]) == [2, 0, 0, 0]
    counts = await send_slow(stage, router, workers, COMPLETIONS, bodies[2:])
    assert min(counts) >= 4
    assert max(counts) <= 24


async def test_siblings_stay_together_before_any_event(stage):
    workers = await stage.workers(4, stalls, events={})
    router = await stage.router(*workers)
    for worker in workers:
        await worker.publisher.publish(stored(ids(16, seed=9)))
    await until(lambda: all(worker.cache.state.exact for worker in router.workers))
    bodies = [{"prompt": ids(8000) + ids(30, seed), "stream": True} for seed in range(1, 5)]
    assert sorted(await send_slow(stage, router, workers, COMPLETIONS, bodies)) == [0, 0, 0, 4]


@pytest.mark.parametrize("load", [{"running": 30, "waiting": 5}, {"running": 2, "kv_usage": 1.0}])
async def test_load_that_only_the_worker_knows_of_counts(stage, load):
    busy, idle = await stage.workers(2)
    vars(busy).update(load)
    router = await stage.router(busy, idle)
    for seed in range(4):
        await router.complete(ids(500, seed))
    assert (len(busy.requests), len(idle.requests)) == (0, 4)


@pytest.mark.parametrize("index", ["events", "array events", "modelled", "text", "split"])
async def test_each_chat_returns_to_its_own_worker(stage, index):
    events = {"array events": "array", "modelled": None}.get(index, "map")
    fleet = await stage.stack.enter_async_context(emulated_fleet(3, events=events, speed=5))
    *pair, decoder = fleet.workers
    flags = {"tokenizer": "/no/tokenizer"} if index == "text" else {}
    router = await (
        stage.router(prefill=pair, decode=[decoder]) if index == "split" else stage.router(*pair, **flags)
    )
    client = await stage.stack.enter_async_context(
        openai.AsyncOpenAI(base_url=router.url + "/v1", api_key="-")
    )
    system = {"role": "system", "content": words(0, 200)}
    chats = [[system, {"role": "user", "content": words(seed, 20_000)}] for seed in (1, 2)]

    async def turn(messages):
        options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 20}
        chunks = [
            c
            async for c in await client.chat.completions.create(
                model="emulated", messages=messages, **options
            )
        ]
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        messages += [
            {"role": "assistant", "content": text},
            {"role": "user", "content": words(len(messages), 50)},
        ]
        return chunks[-1].usage.prompt_tokens_details.cached_tokens

    assert await asyncio.gather(*map(turn, chats)) == [0, 0]
    for messages in (chats[1], chats[1], chats[0], chats[1], chats[0]):
        assert await turn(messages) > 20_000
    await until(lambda: router.idle() and not any(worker.engine.kv_usage for worker in fleet.workers))


async def test_a_cold_router_learns_a_warm_workers_prefix_without_replay(stage):
    fleet = await stage.stack.enter_async_context(
        emulated_fleet(1, EngineConfig(block_size=16), replay=False)
    )
    prefix = ids(1600)
    earlier = await stage.router(*fleet.workers)
    await earlier.complete(prefix, model="emulated", max_tokens=1)
    await earlier.stop()
    router = await stage.router(*fleet.workers)
    cache = router.workers[0].cache

    async def anchored(seeds=iter(range(1, 1000))):  # noqa: B008
        # Repeated, because a new subscriber may miss its first events.
        await router.complete(prefix + [next(seeds)] * 40, model="emulated", max_tokens=1)
        return cache.counts["anchored"]

    await until(anchored)
    assert set(cache.tiers[0].held) >= set(prompt_of(prefix).keys("emulated", 16))
    reply = await router.complete([*prefix, 7], model="emulated", max_tokens=1)
    assert (
        [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]]
        == router.credit([*prefix, 8])
        == [1600]
    )


async def test_a_stalled_tokenizer_holds_up_nothing(stage):
    entered, resume = threading.Event(), threading.Event()
    stage.stack.callback(resume.set)

    class Stalling(Encoder):
        def encode(self, request):
            if request.size > 100_000:
                entered.set()
                resume.wait()
            return super().encode(request)

    router = await stage.router(await stage.worker(), prompts=PromptReader(lambda source: Stalling()))
    huge = asyncio.create_task(router.post(CHAT, json=chat("word " * 30_000)))
    await until(entered.is_set)
    assert (await router.get("/health")).status_code == 200
    assert (await router.post(CHAT, json=chat(stream=True))).content == token() + DONE
    assert (await huge).status_code == 200


@pytest.mark.parametrize("slo", [None, SLO(ttft=3, tpot=0.05)])
def test_in_a_large_fleet_a_prompt_finds_its_holder_and_others_spread(slo):
    core, system = Core(*["colocated"] * 200), ids(1024)
    for number in range(200):
        core.cache(system + ids(4096, number + 1), only=number)
    for number in (3, 77, 199):
        assert core.place(system + ids(4100, number + 1), slo=slo) == [number]
    for seed in range(1000, 1197):
        core.place(system + ids(4096, seed), slo=slo)
    assert [worker.in_flight for worker in core.workers] == [1] * 200
