"""Conversations move by a copy of their prefix, on emulated workers."""

import pytest

from kvrouter import router as assembly
from kvrouter.fleet import servers
from kvrouter_loadtest.emulator import MODEL_NAME
from tests.proxy.test_agents_apis import EACH_API, OPENINGS, PATHS, fleet_of, words
from tests.support.clients import ask
from tests.support.copying import any_role_router
from tests.support.stage import until


@pytest.fixture
def quick_loops(monkeypatch):
    monkeypatch.setattr(servers, "REAP_SECONDS", 0.001)
    monkeypatch.setattr(assembly, "CONVERSATION_EXPIRY_SECONDS", 0.01)


async def remove(router, worker):
    reply = await router.http.delete(f"{router.operator_url}/admin/workers", params={"url": worker.url})
    reply.raise_for_status()


@EACH_API
async def test_after_a_copy_the_answer_and_its_usage_are_those_of_the_source(stage, api):
    source, target = await fleet_of(stage, 2)
    router = await any_role_router(stage, source, target)

    async def streamed(url, text):
        asked = await ask(api, url, MODEL_NAME, text, 4)
        return asked.answer, asked.tokens

    async def whole(url, text):
        limit = "max_output_tokens" if api == "responses" else "max_tokens"
        body = {"model": MODEL_NAME, limit: 4, **OPENINGS[api](text)}
        return (await router.post(url + PATHS[api], json=body)).json()["usage"]

    for seed, call in enumerate([streamed, whole], 1):
        await call(router.url, words(320, seed))
        longer = words(320, seed) + words(100, 9)
        assert await call(router.url, longer) == await call(source.url, longer)
        assert target.engine.counters.pulled_tokens == seed * 321


async def test_a_removed_worker_stays_until_its_conversation_has_been_copied(stage, quick_loops):
    workers = await fleet_of(stage, 2, speed=20)
    router = await any_role_router(stage, *workers, policy="goodput")
    # The learned times would depend on this machine's load. The prior's are those of the emulated GPU.
    router.workers[0].ledger.latency.model.try_sample = lambda now: False
    messages = [{"role": "user", "content": words(12_000)}]

    async def turn():
        reply = await router.post(PATHS["chat"], json={"messages": messages, "max_tokens": 2})
        messages.extend([reply.json()["choices"][0]["message"], {"role": "user", "content": words(50, 2)}])
        return reply

    home = (await turn()).headers["x-kvrouter-worker"]
    old, new = sorted(workers, key=lambda worker: worker.url != home)
    await remove(router, old)
    assert await router.metric("kvrouter_worker_live_conversations", worker=old.url) == 1
    assert await router.metric("kvrouter_worker_live_tokens", worker=old.url) >= 12_000
    reply = await turn()
    counters = new.engine.counters
    assert (reply.headers["x-kvrouter-worker"], counters.pulled_tokens) == (new.url, 12_001)
    assert counters.computed_tokens == reply.json()["usage"]["prompt_tokens"] - 12_000
    await until(lambda: [worker.name for worker in router.workers] == [new.url])


async def test_a_removed_worker_goes_when_its_conversation_has_lapsed(stage, quick_loops):
    old, new = await stage.workers(2)
    router = await any_role_router(stage, old, new)
    await router.complete(list(range(200)))
    await remove(router, old)
    assert await router.metric("kvrouter_worker_live_conversations", worker=old.url) == 1
    router.inner._scheduler.conversations.live_seconds = 0
    await until(lambda: len(router.workers) == 1)
