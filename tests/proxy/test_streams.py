"""Streams, connections, and clients that leave."""

import asyncio
import json

import openai
import pytest

from kvrouter import Policy
from kvrouter.http import upstream
from tests.support.scripted import DONE, token
from tests.support.stage import CHAT, chat, raw_post, until


async def prefills(exchange):
    exchange.reply({"kv_transfer_params": {"remote_block_ids": [[1]]}})


@pytest.mark.parametrize("mode", ["colocated", "split", "decoder alone"])
async def test_an_event_arrives_before_the_next_is_written(stage, mode):
    seen = asyncio.Event()

    async def script(exchange):
        exchange.start_stream()
        exchange.write(token("a"))
        await seen.wait()
        exchange.write(DONE)
        exchange.write(b"")

    worker = await stage.worker(script)
    if mode == "colocated":
        router = await stage.router(worker)
    else:
        router = await stage.router(prefill=[await stage.worker(prefills)], decode=[worker])
    body = chat(stream=True, n=2 if mode == "decoder alone" else 1)
    async with router.http.stream("POST", CHAT, json=body) as response:
        chunks = response.aiter_raw()
        assert await anext(chunks) == token("a")
        seen.set()
        assert [chunk async for chunk in chunks] == [DONE]
    assert ("kv_transfer_params" in worker.requests[0].json) == (mode == "split")


async def test_a_json_error_to_a_streamed_request_stays_json(stage):
    async def script(exchange):
        exchange.reply(b'{"error": {"message":"bad"}}', 400)

    response = await (await stage.router(await stage.worker(script))).post(CHAT, json=chat(stream=True))
    assert (response.status_code, response.headers["content-type"]) == (400, "application/json")
    assert response.content == b'{"error": {"message":"bad"}}'


async def test_a_slow_reader_holds_the_worker_back_and_loses_nothing(stage):
    chunk, count, written = token("x" * 60_000), 1000, 0

    async def script(exchange):
        nonlocal written
        exchange.start_stream()
        for written in range(1, count + 1):  # noqa: B007
            exchange.write(chunk)
            await exchange.writer.drain()
        exchange.write(DONE)
        exchange.write(b"")

    router = await stage.router(await stage.worker(script))
    async with router.http.stream("POST", CHAT, json=chat(stream=True)) as response:
        before = -1
        while written != before:
            before = written
            await asyncio.sleep(0.2)
        assert written < count / 2
        assert await response.aread() == chunk * count + DONE


@pytest.mark.parametrize("phase", ["queued", "before headers", "after headers", "mid-stream"])
async def test_clients_that_leave_abort_their_work_and_leak_no_load(stage, phase):
    class Never(Policy):
        def schedule(self, waiting, now):
            return iter(())

    async def script(exchange):
        if phase != "before headers":
            exchange.start_stream()
        if phase == "mid-stream":
            exchange.write(token())
        await exchange.stall()

    worker = await stage.worker(script)
    router = await stage.router(worker, policy=Never() if phase == "queued" else "goodput")
    clients = [await router.connect(raw_post(chat(stream=phase != "before headers"))) for _ in range(20)]

    async def load():
        names = ("kvrouter_waiting_requests", "kvrouter_worker_in_flight_requests")
        return sum([await router.metric(name) for name in names])

    async def all_arrived():
        return await load() == 20 and len(worker.requests) == (0 if phase == "queued" else 20)

    await until(all_arrived)
    for reader, writer in clients:
        if phase == "mid-stream":
            await reader.readuntil(b"data:")
        writer.close()

    async def all_left():
        return await router.metric("kvrouter_requests_total", status="499") == 20

    await until(all_left)
    await until(lambda: all(seen.aborted for seen in worker.requests))
    assert await load() == 0
    assert router.idle()


@pytest.mark.parametrize("ending", ["closed", "ended politely", "closed inside an event"])
async def test_an_answer_cut_short_is_an_explicit_error(stage, ending):
    async def script(exchange):
        exchange.start_stream()
        exchange.write(token() * 4 + (b'data: {"cho' if ending == "closed inside an event" else b""))
        if ending == "ended politely":
            exchange.write(b"")
        exchange.drop()

    workers = await stage.workers(2, script)
    router = await stage.router(*workers)
    text = (await router.post(CHAT, json=chat(stream=True))).content
    assert text.startswith(token() * 4)
    assert b"[DONE]" not in text
    assert json.loads(text.split(b"\n\n")[-2].removeprefix(b"data: "))["error"]["code"] == 502
    assert sum(len(worker.requests) for worker in workers) == 1
    async with openai.AsyncOpenAI(base_url=router.url + "/v1", api_key="-") as client:
        with pytest.raises(openai.APIError, match="worker failed"):
            async for _ in await client.chat.completions.create(**chat(stream=True)):
                pass


@pytest.mark.parametrize("held", [True, False])
async def test_a_plain_reply_cut_short_is_an_error_or_cut_for_the_client_too(stage, held):
    async def script(exchange):
        exchange.start_stream("application/json" if held else "text/plain")
        exchange.write(b'{"choices":')
        exchange.drop()

    router = await stage.router(await stage.worker(script))
    reader, _ = await router.connect(raw_post(chat(), "connection: close"))
    assert (await reader.read()).endswith(b'"code":502}}' if held else b'{"choices":\r\n')


async def test_a_reply_that_ends_by_closing_is_whole(stage):
    async def script(exchange):
        exchange.writer.write(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n\r\nall of it")
        exchange.drop()

    assert (
        await (await stage.router(await stage.worker(script))).post(CHAT, json=chat())
    ).text == "all of it"


async def test_a_dropped_idle_connection_is_retried_on_a_fresh_one(stage):
    async def script(exchange):
        exchange.drop() if exchange.reused else exchange.reply({})

    worker = await stage.worker(script)
    router = await stage.router(worker)
    assert [(await router.post(CHAT, json=chat())).status_code for _ in range(2)] == [200, 200]
    assert [seen.reused for seen in worker.requests] == [False, True, False]


async def test_idle_connections_are_closed_before_vllm_closes_them(stage, monkeypatch):
    assert upstream.IDLE_SECONDS + upstream.SWEEP_SECONDS < 5
    monkeypatch.setattr(upstream, "IDLE_SECONDS", 0.05)
    worker = await stage.worker()
    await (await stage.router(worker)).post(CHAT, json=chat())
    await until(worker.requests[0].writer.is_closing)


@pytest.mark.parametrize("started", [False, True])
async def test_the_request_timeout_aborts_the_worker_and_tells_the_client(stage, started):
    async def script(exchange):
        if started:
            exchange.start_stream()
            exchange.write(token())
        await exchange.stall()

    worker = await stage.worker(script)
    response = await (await stage.router(worker, request_timeout_secs=2)).post(CHAT, json=chat(stream=True))
    assert response.status_code == (200 if started else 504)
    assert b'"code":504' in response.content
    await until(lambda: worker.requests[0].aborted)


async def test_the_preamble_of_a_response_waits_for_its_first_token_but_a_keep_alive_does_not(stage):
    preamble = b"event: response.created\ndata: {}\n\nevent: response.in_progress\ndata: {}\n\n"
    comment, delta = b": keep-alive\n\n", b"event: response.output_text.delta\ndata: {}\n\n"

    async def script(exchange):
        exchange.start_stream()
        exchange.write(preamble)
        await asyncio.sleep(0.05)
        exchange.write(comment)

    worker = await stage.worker(script)
    router = await stage.router(worker)
    body = {"input": "hi", "stream": True}
    async with router.http.stream("POST", "/v1/responses", json={**body, "request_id": "mine"}) as response:
        chunks = response.aiter_raw()
        assert (
            await anext(chunks),
            router.workers[0].decoding,
            worker.requests[0].json["request_id"][:5],
        ) == (
            comment,
            0,
            "resp_",
        )
        worker.requests[0].write(delta)
        assert (await anext(chunks), router.workers[0].decoding) == (preamble + delta, 1)
