"""Aliases, LoRA adapters, other APIs and WebSockets."""

import asyncio

import pytest
import websockets

from tests.prompt.models import write_model
from tests.support.stage import CHAT, chat, until


async def test_an_alias_is_listed_and_reaches_its_models_workers_under_the_real_name(stage, serve):
    workers = [await stage.worker(models=[name]) for name in ("m", "other")]
    router = await serve(workers, config="models: {other: {aliases: [gpt-4o]}}")
    assert [entry["id"] for entry in (await router.get("/v1/models")).json()["data"]] == [
        "m",
        "other",
        "gpt-4o",
    ]
    await router.post(CHAT, json=chat(model="gpt-4o"))
    await router.post("/v1/audio/transcriptions", data={"model": "gpt-4o"}, files={"file": b"RIFF"})
    assert workers[1].requests[0].json == chat(model="other")
    assert b"\r\n\r\nother\r\n" in workers[1].requests[1].body


async def test_a_lora_request_goes_where_its_adapter_is_loaded_and_never_over_the_limit(stage):
    workers = await stage.workers(3, lambda exchange: exchange.stall())
    for worker, in_use in zip(workers, ("a,b", "c", ""), strict=True):
        worker.models += [{"id": name, "root": f"/{name}", "parent": "m"} for name in "abcde"]
        info = 'lora_requests_info{{max_lora="2",running_lora_adapters="{}",waiting_lora_adapters=""}}'
        worker.series |= {info.format(in_use): 20, info.format("d,e"): 10}
    router, requests = await stage.router(*workers), []
    for name in "cbded":
        requests.append(asyncio.create_task(router.post(CHAT, json=chat(name, model=name, stream=True))))
        await until(lambda: sum(len(worker.requests) for worker in workers) == len(requests))
    served = [{seen.json["model"] for seen in worker.requests} for worker in workers]
    assert served[0] == {"b"} and "c" in served[1] and sum("d" in each for each in served) == 1
    assert max(map(len, served)) == 2
    for request in requests:
        request.cancel()


FORMS = {
    "/v1/messages": lambda text: {
        "system": text,
        "messages": [{"role": "user", "content": "hi"}],
        "max_tokens": 9,
    },
    "/v1/responses": lambda text: {"instructions": text, "input": "hi", "max_output_tokens": 9},
}


@pytest.mark.parametrize("path", FORMS)
async def test_other_apis_find_what_a_chat_has_cached(stage, tmp_path, path):
    workers = await stage.workers(3, root=write_model(tmp_path))
    router, texts = await stage.router(*workers), [letter * 3000 for letter in "abc"]
    for text in texts:
        await router.post(CHAT, json={"messages": [{"role": "system", "content": text}]})
    for text in texts[::-1]:
        await router.post(path, json=FORMS[path](text))
    assert [
        [
            seen.body.count(worker.requests[0].json["messages"][0]["content"].encode())
            for seen in worker.requests
        ]
        for worker in workers
    ] == [[1, 1]] * 3


@pytest.mark.parametrize(
    ("path", "fields", "prefilled"),
    [
        ("/v1/messages", {}, {"max_tokens": 1}),
        (
            "/v1/messages",
            {"thinking": {"type": "enabled", "budget_tokens": 5}},
            {"max_tokens": 1, "thinking": None},
        ),
        ("/v1/responses", {}, {"max_output_tokens": 1, "store": False, "max_tokens": None}),
        ("/v1/responses", {"background": True}, None),
        ("/v1/responses", {"tools": [{"type": "code_interpreter"}]}, None),
        ("/v1/responses", {"tools": [{"type": "custom"}, {"type": "web_search"}]}, {"max_output_tokens": 1}),
    ],
)
async def test_other_apis_are_split(stage, path, fields, prefilled):
    async def prefills(exchange):
        exchange.reply({"kv_transfer_params": {"a": 1}})

    prefiller, decoder = await stage.worker(prefills), await stage.worker()
    await (await stage.router(prefill=[prefiller], decode=[decoder])).post(
        path, json=(body := FORMS[path]("x") | fields)
    )
    assert [{key: seen.json.get(key) for key in prefilled} for seen in prefiller.requests] == [
        prefilled
    ] * bool(prefilled)
    ids = [seen.json.get("request_id") for seen in (*prefiller.requests, *decoder.requests)]
    assert len(set(ids)) == 1 and bool(ids[0]) == (path == "/v1/responses")
    assert {"request_id": None} | decoder.requests[0].json == body | {"request_id": ids[0]} | (
        {"kv_transfer_params": {"a": 1}} if prefilled else {}
    )


async def test_any_replica_goes_straight_to_the_worker_that_has_a_response(stage):
    async def stores(exchange):
        exchange.reply({"id": exchange.json.get("request_id") if exchange.body else None})

    workers = await stage.workers(4, stores)
    first, second = [await stage.router(*workers, policy="random") for _ in range(2)]
    name = (await first.post("/v1/responses", json={"input": "hi"})).json()["id"]
    for _ in range(3):
        await second.get(f"/v1/responses/{name}")
        await second.post("/v1/responses", json={"input": "more", "previous_response_id": name})
    assert sorted(len(worker.requests) for worker in workers) == [0, 0, 0, 7]


@pytest.fixture
async def realtime(stage):
    """A worker whose /v1/realtime is a real WebSocket server."""

    async def echo(socket):
        await socket.send(socket.request.path)
        async for message in socket:
            await (socket.close() if message == "bye" else socket.send(message))

    server = await stage.stack.enter_async_context(websockets.serve(echo, "127.0.0.1", 0, max_size=None))

    async def script(exchange):
        if "refuse" in exchange.target:
            return exchange.reply({}, 403)
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        lines = "".join(f"{name}: {value}\r\n" for name, value in exchange.headers.items())
        writer.write(f"GET {exchange.target} HTTP/1.1\r\n{lines}\r\n".encode())
        return await asyncio.gather(pump(reader, exchange.writer), pump(exchange.reader, writer))

    async def pump(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
        writer.close()

    return await stage.worker(script)


@pytest.mark.parametrize("closer", ["client", "worker"])
async def test_a_websocket_is_relayed_and_counts_as_load(realtime, serve, closer):
    router = await serve([realtime])
    async with websockets.connect(
        f"ws{router.url[4:]}/v1/realtime?model=m", max_size=None, proxy=None
    ) as socket:
        assert await socket.recv() == "/v1/realtime?model=m"
        await socket.send(large := bytes(range(256)) * 20_000)
        assert await socket.recv() == large
        assert await router.metric("kvrouter_worker_in_flight_requests") == 1
        if closer == "worker":
            await socket.send("bye")
            await socket.wait_closed()
    await router.reaches(1, "kvrouter_requests_total", status="101")
    router.process.terminate()
    assert (await router.process.wait(), "Traceback" in router.log) == (0, False)


async def test_a_refused_upgrade_opens_no_way_to_the_workers_other_routes(realtime, stage):
    router = await stage.router(realtime)
    upgrade = b"GET /v1/realtime?refuse HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n"
    reader, _ = await router.connect(upgrade + b"POST /sleep HTTP/1.1\r\nconnection: close\r\n\r\n")
    assert [reply[:3] for reply in (await reader.read()).split(b"HTTP/1.1 ")[1:]] == [b"403", b"404"]
    assert [seen.target for seen in realtime.requests] == ["/v1/realtime?refuse"]
