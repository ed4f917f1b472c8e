"""Clients and scrapers as they are: they retry by themselves, leave fields out and ask for formats."""

import asyncio

import anthropic
import openai
import pytest

from kvrouter import Policy, Refuse
from kvrouter.telemetry import request_metrics
from tests.support.scripted import ScriptedWorker
from tests.support.stage import CHAT, chat, until


async def ask_openai(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-") as client:
        await client.chat.completions.create(**chat())


async def ask_anthropic(url):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="-") as client:
        await client.messages.create(**chat(max_tokens=5))


@pytest.mark.parametrize("ask", [ask_openai, ask_anthropic])
@pytest.mark.parametrize("last_words", [False, True], ids=["dies", "answers 500"])
@pytest.mark.parametrize("split", [False, True])
async def test_a_request_that_crashes_workers_reaches_three_whatever_its_client_does(
    stage, ask, last_words, split
):
    crashed = []

    async def mortal():
        async def script(exchange):
            if exchange.json.get("max_tokens") == 1:
                exchange.reply({"kv_transfer_params": {"remote_block_ids": [1]}})
                return
            crashed.append(worker)
            worker.stop_listening()
            if last_words:
                exchange.reply({"error": {"message": "EngineDeadError"}}, 500, [("connection", "close")])
                await exchange.writer.drain()
            await worker.stop()

        worker = await ScriptedWorker(script).start()
        stage.stack.push_async_callback(worker.stop)
        return worker

    workers = [await mortal() for _ in range(10)]
    router = await (
        stage.router(prefill=workers[:1], decode=workers[1:]) if split else stage.router(*workers)
    )
    with pytest.raises((openai.InternalServerError, anthropic.InternalServerError)):
        await ask(router.url)
    assert len(crashed) == 3


async def test_a_busy_fleet_leaves_the_client_free_to_retry(stage):
    async def busy(exchange):
        exchange.reply({"error": {}}, 503)

    router = await stage.router(*await stage.workers(2, busy))
    reply = await router.post(CHAT, json=chat())
    assert (reply.status_code, reply.headers.get("x-should-retry")) == (503, None)


async def test_a_refused_burst_is_told_to_return_at_different_times(stage):
    class Refusing(Policy):
        def schedule(self, waiting, now):
            return map(Refuse, waiting)

    router = await stage.router(await stage.worker(), policy=Refusing())
    replies = await asyncio.gather(*(router.post(CHAT, json=chat()) for _ in range(60)))
    waits = [int(reply.headers["retry-after-ms"]) for reply in replies]
    assert min(waits) >= 1000 and max(waits) <= 4000 and len(set(waits)) > 30
    assert {reply.headers["retry-after"] for reply in replies} >= {"2", "3", "4"}


async def test_a_longer_queue_gives_a_longer_wait(stage):
    class Holding(Policy):
        def schedule(self, waiting, now):
            return (Refuse(request) for request in waiting if request.max_tokens)

    router = await stage.router(await stage.worker(), policy=Holding())
    held = [asyncio.create_task(router.post(CHAT, json=chat())) for _ in range(200)]
    await router.reaches(200, "kvrouter_waiting_requests")
    reply = await router.post(CHAT, json=chat(max_tokens=1))
    # 200 prompts of the 1,000 tokens that a fresh router expects, at 24 ms each.
    assert 4800 <= int(reply.headers["retry-after-ms"]) <= 9700
    for task in held:
        task.cancel()


@pytest.mark.parametrize("name", [{}, {"model": ""}, {"model": None}, {"model": 7}])
async def test_a_request_that_names_no_model_gets_the_only_one_or_an_error(stage, name):
    first, second = await stage.worker(), await stage.worker(models=["other"], root="/other")
    body = {"messages": chat()["messages"], **name}
    alone, both = await stage.router(first), await stage.router(first, second)
    assert (await alone.post(CHAT, json=body)).status_code == 200
    refused = await both.post(CHAT, json=body)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "model")
    assert ([seen.json for seen in first.requests], second.requests) == ([body], [])
    # The answer must not change its model while the other's workers are down.
    await second.stop()
    await until(lambda: not both.workers[1].healthy)
    assert (await both.post(CHAT, json=body)).status_code == 400


@pytest.mark.parametrize(
    ("accept", "kind"),
    [
        ("*/*", "text/plain; version=0.0.4"),
        ("text/plain;version=0.0.4", "text/plain; version=0.0.4"),
        ("application/openmetrics-text;version=1.0.0", "application/openmetrics-text; version=1.0.0"),
    ],
)
async def test_metrics_come_in_the_format_that_is_asked_for(stage, accept, kind):
    router = await stage.router(await stage.worker())
    for url in (router.url, router.operator_url):
        reply = await router.get(f"{url}/metrics", headers={"accept": accept})
        assert reply.headers["content-type"].startswith(kind)
        assert reply.text.endswith("# EOF\n") == ("openmetrics" in kind)


async def test_error_series_exist_before_their_first_error(stage):
    worker = await stage.worker()
    router = await stage.router(worker)
    series = 'kvrouter_requests_total{model="m",slo="missed",status="503"}'
    assert f"{series} 0.0" in (await router.get("/metrics")).text
    await worker.stop()
    await until(lambda: not router.workers[0].healthy)
    assert (await router.post(CHAT, json=chat())).status_code == 503
    assert f"{series} 1.0" in (await router.get("/metrics")).text


async def test_the_model_label_is_bounded(stage, monkeypatch):
    monkeypatch.setattr(request_metrics, "MAX_MODELS", 2)
    router = await stage.router(await stage.worker(models=list("abcd")))
    for name in "abcd":
        await router.post(CHAT, json=chat(model=name))
    assert await router.metric("kvrouter_requests_total", model="(other)", status="200") == 2
