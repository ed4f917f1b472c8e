"""The OpenAI client, through the router, to real vLLM workers. Their own counters are the proof."""

import asyncio
import os
import random
import signal
from contextlib import asynccontextmanager, contextmanager

import httpx
import openai
import pytest

from kvrouter import Policy, Send, Warm
from kvrouter.http.upstream import Pool
from kvrouter_loadtest.bench.router_process import router_process
from tests.real_vllm.workers import MODEL
from tests.support.stage import CHAT, metric, until

BLOCK = 128
WORDS = "river stone cloud window garden silver winter market letter forest candle bridge".split()  # noqa: SIM905


def conversation(seed, words=300):
    text = " ".join(random.Random(seed).choices(WORDS, k=words))
    return [{"role": "user", "content": f"{seed}. Write a story with these words: {text}"}]


async def read(url, name, **labels):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
        return metric((await http.get(f"{url}/metrics")).text, name, **labels)


async def sources(worker):
    """Prompt tokens so far: computed, found in the cache, and transferred."""
    names = ("local_compute", "local_cache_hit", "external_kv_transfer")
    return [await read(worker.url, "vllm:prompt_tokens_by_source_total", source=name) for name in names]


async def since(before, worker):
    return [now - then for now, then in zip(await sources(worker), before, strict=True)]


async def ask(url, messages, max_tokens=16, **options):
    """The streamed greedy text, and the usage."""
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        stream = await client.chat.completions.create(
            model=MODEL,
            messages=messages,
            max_tokens=max_tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            **options,
        )
        chunks = [chunk async for chunk in stream]
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices), chunks[
        -1
    ].usage


def cached(usage):
    return usage.prompt_tokens_details.cached_tokens


async def nothing_pinned(workers):
    names = ("vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting")
    return not any([await read(worker.url, name) for worker in workers for name in names])


async def check_blocks_are_released(prefiller, decoder):
    """A prefiller frees pinned blocks by itself when their lease ends, but it counts those."""
    await until(lambda: nothing_pinned([prefiller, decoder]), 120)
    assert await read(prefiller.url, "vllm:nixl_num_kv_expired_reqs_total") == 0


@contextmanager
def engine_frozen(worker):
    """Its API server goes on taking requests, and none can end."""
    os.killpg(worker.process.pid, signal.SIGSTOP)
    worker.process.send_signal(signal.SIGCONT)
    try:
        yield
    finally:
        os.killpg(worker.process.pid, signal.SIGCONT)


@asynccontextmanager
async def router_url(flags):
    async with router_process(flags) as (url, _, _):
        yield url
        assert await read(url, "kvrouter_policy_failures_total") == 0


async def test_a_split_request_computes_nothing_on_the_decoder(vllm_pair):
    prefiller, decoder = vllm_pair
    messages = conversation(1)
    alone, _ = await ask(decoder.url, messages, extra_body={"cache_salt": "apart"})
    flags = ["--prefill", prefiller.url, "--decode", decoder.url, "--vllm-pd-disaggregation"]
    async with router_url(flags) as url:
        before = [await sources(worker) for worker in vllm_pair]
        text, usage = await ask(url, messages)
        tokens = usage.prompt_tokens
        assert await since(before[0], prefiller) == [tokens, 0, 0]
        assert await since(before[1], decoder) == [0, 0, tokens]
        assert (text, cached(usage), usage.completion_tokens) == (alone, 0, 16)
        again, usage = await ask(url, messages)
        assert (again, cached(usage)) == (alone, (tokens - 1) // BLOCK * BLOCK)
    await check_blocks_are_released(prefiller, decoder)


async def test_slices_compute_each_token_once_and_change_nothing(vllm_pair, stage):
    class BlockByBlock(Policy):
        def schedule(self, waiting, now):
            for request in waiting:
                worker = request.workers[0]
                end = worker.cached_tokens(request) + BLOCK
                yield Warm(request, worker, end) if end < request.warmable_tokens else Send(request, worker)

    worker, messages = vllm_pair[1], conversation(30)
    alone, _ = await ask(worker.url, messages, max_tokens=4, extra_body={"cache_salt": "apart"})
    router, before = await stage.router(worker, policy=BlockByBlock()), await sources(worker)
    text, usage = await ask(router.url, messages, max_tokens=4)
    assert (text, cached(usage), router.workers[0].counters.legs["prefill"]) == (alone, 0, 2)
    assert (await since(before, worker))[0] == usage.prompt_tokens


async def test_several_sequences_run_on_one_worker(vllm_pair, stage):
    prefiller, decoder = vllm_pair
    router, before = await stage.router(prefill=[prefiller], decode=[decoder]), await sources(prefiller)
    for fields, choices in (({"prompt": "a", "n": 3}, 3), ({"prompt": ["a", "b c"]}, 2)):
        reply = await router.post("/v1/completions", json={"model": MODEL, "max_tokens": 2, **fields})
        assert len(reply.json()["choices"]) == choices
    assert await since(before, prefiller) == [0, 0, 0]


async def test_follow_ups_go_to_their_cache_as_predicted_also_after_a_restart(vllm_pair, redis, tmp_path):
    # With no replay, only Redis can make the second router warm.
    config = tmp_path / "kvrouter.yaml"
    entries = [f"- {{url: '{w.url}', kv_events: {{endpoint: '{w.events}'}}}}" for w in vllm_pair]
    config.write_text("\n".join(["workers:", *entries, f"redis_url: {redis.url}"]))
    chats, homes = [conversation(2), conversation(3)], {}

    async def turn(url, number):
        predicted = "kvrouter_worker_predicted_cached_tokens_total"
        before, predicted_before = [await sources(worker) for worker in vllm_pair], await read(url, predicted)
        text, usage = await ask(url, chats[number])
        chats[number] += [{"role": "assistant", "content": text}, *conversation(len(chats[number]), 100)]
        used = [await since(*pair) for pair in zip(before, vllm_pair, strict=True)]
        home = homes.setdefault(number, max((0, 1), key=used.__getitem__))
        assert used[home] == [usage.prompt_tokens - cached(usage), cached(usage), 0]
        assert await read(url, predicted) - predicted_before == cached(usage)
        return cached(usage)

    async with router_url(["--config", str(config)]) as url:
        assert [await turn(url, number) for number in (0, 1)] == [0, 0]
        assert set(homes.values()) == {0, 1}
        assert min([await turn(url, number) for number in (1, 0)]) >= 2 * BLOCK
        assert await read(url, "kvrouter_index_blocks") == await read(
            url, "kvrouter_index_blocks", tier="gpu"
        )
    async with router_url(["--config", str(config)]) as url:
        assert min([await turn(url, number) for number in (1, 1, 0)]) >= 3 * BLOCK


async def test_a_new_router_finds_the_events_and_replays_them(vllm_pair):
    messages = conversation(4)
    await ask(vllm_pair[1].url, messages, max_tokens=1)
    async with router_url(["--worker-urls", *(worker.url for worker in vllm_pair)]) as url:
        _, usage = await ask(url, messages, max_tokens=1)
        assert await read(url, "kvrouter_worker_predicted_cached_tokens_total") == cached(usage) == 2 * BLOCK


async def test_a_cold_router_anchors_a_warm_workers_prefix_without_replay(vllm_pair, stage, tmp_path):
    worker, prefix = vllm_pair[0], list(range(1000, 1000 + 2 * BLOCK))
    config = tmp_path / "kvrouter.yaml"
    config.write_text(f"workers: [{{url: '{worker.url}', kv_events: {{endpoint: '{worker.events}'}}}}]")
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        await http.post(f"{worker.url}/v1/completions", json={"prompt": prefix, "max_tokens": 1})
    router = await stage.router(config=config)
    await router.complete(prefix + list(range(2000, 2001 + BLOCK)), model=MODEL, max_tokens=1)
    cache = router.workers[0].cache
    await until(lambda: cache.counts["anchored"])
    assert cache.sizes() == {"gpu": 3, "cpu": 0, "storage": 0, "pending": 0, "modelled": 0}


@pytest.mark.parametrize("phase", ["prefill", "between the legs", "decode"])
async def test_an_abandoned_request_leaves_nothing_pinned(vllm_pair, stage, monkeypatch, phase):
    prefiller, decoder = vllm_pair
    router = await stage.router(prefill=[prefiller], decode=[decoder])
    await until(lambda: nothing_pinned(vllm_pair))
    connecting, acquire = asyncio.Event(), Pool.acquire

    async def slow_to_connect(pool, *, fresh=False):
        if (
            phase == "between the legs"
            and pool is router.inner._pools[router.workers[1]]
            and not connecting.is_set()
        ):
            connecting.set()
            await asyncio.Future()
        return await acquire(pool, fresh=fresh)

    monkeypatch.setattr(Pool, "acquire", slow_to_connect)
    body = {
        "model": MODEL,
        "messages": conversation(phase),
        "max_tokens": 3000,
        "ignore_eos": True,
        "stream": True,
    }
    request = asyncio.create_task(router.post(CHAT, json=body))
    if phase == "prefill":
        # The engine finds the request when it thaws, and the client leaves as it begins.
        with engine_frozen(prefiller):
            await until(lambda: router.workers[0].flights)
            async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
                # Rendered behind the request, which the server has then passed on.
                reply = await http.post(f"{prefiller.url}/tokenize", json={"messages": body["messages"]})
            assert reply.status_code == 200
            assert router.workers[0].flights
    elif phase == "between the legs":
        await connecting.wait()
        await until(lambda: read(prefiller.url, "vllm:kv_cache_usage_perc"))
    else:
        await until(lambda: read(decoder.url, "vllm:num_requests_running"), 300)
    request.cancel()
    await until(router.idle)
    if phase == "prefill":
        # Behind the abandoned prefill, so that the gauges below are not read before it has run.
        await ask(prefiller.url, conversation(5, 1), max_tokens=1)
    await check_blocks_are_released(prefiller, decoder)
