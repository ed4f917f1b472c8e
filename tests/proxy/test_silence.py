"""A stream may be silent for long, on the worker's side and on the client's."""

import asyncio

import pytest

from kvrouter import Policy, Refuse
from kvrouter.dispatch import keep_alive
from kvrouter.protocols.replies import KEEP_ALIVE
from tests.prompt.models import write_model
from tests.proxy.test_agents_apis import SlicesOnce
from tests.support.scripted import DONE, answer, token
from tests.support.stage import CHAT, chat, until


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(keep_alive, "FIRST_SECONDS", 0.05)
    monkeypatch.setattr(keep_alive, "PERIOD_SECONDS", 0.05)


@pytest.mark.parametrize("way", ["whole", "sliced", "split"])
async def test_a_long_prefill_is_bridged_by_keep_alives(stage, tmp_path, quick, way):
    prefilled = asyncio.Event()

    async def slow(exchange):
        await prefilled.wait()
        await answer(exchange)

    first, second = await stage.workers(2, slow, root=write_model(tmp_path))
    if way == "split":
        router = await stage.router(prefill=[first], decode=[second])
    else:
        router = await stage.router(first, policy=SlicesOnce() if way == "sliced" else "goodput")
    received = b""
    async with router.http.stream("POST", CHAT, json=chat("a" * 1000, stream=True)) as reply:
        async for chunk in reply.aiter_bytes():
            received += chunk
            if received.count(KEEP_ALIVE) >= 3:
                prefilled.set()
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert received.replace(KEEP_ALIVE, b"") == token() + DONE
    assert len(first.requests) + len(second.requests) == (1 if way == "whole" else 2)


async def test_a_request_that_is_only_held_gets_a_true_429(stage, quick):
    class Holds(Policy):
        def schedule(self, waiting, now):
            return [Refuse(request) for request in waiting if now - request.arrival > 0.3]

    router = await stage.router(await stage.worker(), policy=Holds())
    assert (await router.post(CHAT, json=chat(stream=True))).status_code == 429


@pytest.mark.parametrize("early", [True, False])
async def test_a_slices_error_has_the_apis_own_shape_and_while_it_is_early_its_status(
    stage, tmp_path, request, early
):
    async def refuses(exchange):
        await asyncio.sleep(0.2)
        exchange.reply({"error": {"message": "No.", "code": 400}}, 400)

    if not early:
        request.getfixturevalue("quick")
    router = await stage.router(await stage.worker(refuses, root=write_model(tmp_path)), policy=SlicesOnce())
    reply = await router.post("/v1/messages", json=chat("a" * 1000, stream=True, max_tokens=5))
    error = '{"type":"error","error":{"type":"invalid_request_error","message":"No."}}'
    assert (reply.status_code, error in reply.text) == (400 if early else 200, True)


@pytest.mark.parametrize(
    ("counts", "running", "arrives"),
    [(True, 2, True), (False, 2, False), (True, 1, False)],
    ids=["it generates", "its counter stands still", "it has lost one"],
)
async def test_a_silent_stream_is_cut_only_if_its_worker_is_not_generating_it(
    stage, counts, running, arrives
):
    async def buffers(exchange):
        exchange.start_stream()
        exchange.write(token())
        for _ in range(60):
            worker.series["generation_tokens_total"] += counts
            await asyncio.sleep(0.1)
        exchange.write(token("call") + DONE)
        exchange.write(b"")

    worker = await stage.worker(buffers)
    worker.series["generation_tokens_total"] = 0
    worker.running = running
    router = await stage.router(worker, idle_timeout_secs=3)
    replies = await asyncio.gather(*(router.post(CHAT, json=chat(stream=True)) for _ in range(2)))
    assert all(reply.content.endswith(token("call") + DONE) for reply in replies) == arrives
    await until(router.idle)
