"""Tenants are strangers, with nothing set but their keys."""

import json
import re

import openai
import pytest

from tests.support.stage import CHAT, chat, raw_post

KEYS = [{"key": name, "tenant": name[0]} for name in ("a", "a2", "b")]


def key(name):
    return {"authorization": f"Bearer {name}"}


def response_store():
    stored = {}

    async def script(exchange):
        named = re.match(r"/v1/responses/([^/]+)", exchange.target)
        wanted = named[1] if named else exchange.json.get("previous_response_id")
        if wanted and wanted not in stored:
            exchange.reply({"error": {"message": "none"}}, 404)
        elif named:
            exchange.reply(stored[wanted])
        else:
            response_id = exchange.json["request_id"]
            exchange.reply(stored.setdefault(response_id, {"id": response_id, "object": "response"}))

    return script


@pytest.mark.parametrize("started", [1000.0, None], ids=["a start time", "none"])
@pytest.mark.parametrize("isolated", [True, False])
async def test_a_stored_response_is_its_tenants_alone_on_every_replica(stage, isolated, started):
    workers = [await stage.worker(response_store()) for _ in range(3)]
    for worker in workers:
        worker.started = started
    routers = [await stage.router(*workers, client_keys=KEYS, isolate_tenants=isolated) for _ in range(2)]

    def responses(router, name):
        client = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key=name, max_retries=0)
        stage.stack.push_async_callback(client.close)
        return client.responses

    def uses(api, response_id):
        yield api.retrieve(response_id)
        yield api.cancel(response_id)
        yield api.create(model="m", input="Go on", previous_response_id=response_id)

    own = (await responses(routers[0], "a").create(model="m", input="Hi")).id
    theirs = (await responses(routers[0], "b").create(model="m", input="Hi")).id
    for router in routers:
        for response_id in (own, own[:-16], own[:-16] + theirs[-16:]):
            for use in uses(responses(router, "b"), response_id):
                with pytest.raises(openai.NotFoundError):
                    await use
    assert sum(len(worker.requests) for worker in workers) == 2
    for router in routers:
        retrieved, cancelled, continued = [await use for use in uses(responses(router, "a2"), own)]
        assert retrieved.id == cancelled.id == own != continued.id


async def test_tenants_get_salts_that_no_client_can_choose(stage):
    worker = await stage.worker()
    routers = [await stage.router(worker, client_keys=KEYS) for _ in range(2)]

    async def salt(name, router=routers[0], **fields):
        await router.post(CHAT, json=chat(**fields), headers=key(name))
        return worker.requests[-1].json["cache_salt"]

    assert (await routers[0].post("/cohere/v2/chat", json=chat(), headers=key("a"))).status_code == 403
    own = await salt("a")
    assert own == await salt("a2") == await salt("a", routers[1])
    assert len({own, await salt("b"), await salt("b", cache_salt=own), await salt("a", cache_salt="x")}) == 4


async def test_sharing_the_cache_is_a_choice(stage, serve):
    worker = await stage.worker()
    router = await serve([worker], "--no-isolate-tenants", config=json.dumps({"client_keys": KEYS}))
    for path in (CHAT, "/cohere/v2/chat"):
        assert (await router.post(path, json=chat(), headers=key("a"))).status_code == 200
    assert [seen.json for seen in worker.requests] == [chat()] * 2


async def test_a_sole_tenant_may_use_routes_that_take_no_salt(stage):
    router = await stage.router(await stage.worker(), client_keys=KEYS[:2])
    assert (await router.post("/cohere/v2/chat", json=chat(), headers=key("a"))).status_code == 200


IMAGE = '{"type":"image_url","image_url":null,"uuid":"cat"}'


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, f'{{"messages":[{{"role":"user","content":[{IMAGE}]}}]}}'),
        (CHAT, f'{{"messages": [ {{"content": [ {IMAGE} ]}} ]}}'.replace("uuid", "\\u0075uid")),
        ("/v1/chat/completions/batch", f'{{"messages":[[{{"content":[{IMAGE}]}}]]}}'),
        ("/v1/responses", f'{{"input":[{{"type":"function_call_output","output":[{IMAGE}]}}]}}'),
        ("/rerank", f'{{"query":{{"content":[{IMAGE}]}}}}'),
        ("/inference/v1/generate", '{"features":{"mm_hashes":{"image":["cat"]}}}'),
    ],
)
async def test_tenants_who_give_their_media_one_name_do_not_get_each_others(stage, path, body):
    worker = await stage.worker()
    router = await stage.router(worker, client_keys=KEYS, isolate_tenants=False)
    for name in ("a", "a2", "b"):
        await router.post(path, content=body, headers=key(name))
    first, again, other = [{**seen.json, "request_id": ""} for seen in worker.requests]
    assert first == again != other
    assert "cat" not in str([first, other])


async def test_a_uuid_that_names_no_media_is_left_alone(stage):
    worker = await stage.worker()
    router = await stage.router(worker, client_keys=KEYS, isolate_tenants=False)
    call = {"type": "tool_use", "input": {"uuid": "1", "content": [{"uuid": "2"}]}}
    body = chat([call], tools=[{"input_schema": {"uuid": "3"}}], metadata={"uuid": "4"})
    await router.post("/v1/messages", json=body, headers=key("a"))
    assert worker.requests[0].json == body


async def test_a_tenant_sees_neither_addresses_nor_others_traffic(stage):
    prefiller, decoder = await stage.workers(2)
    router = await stage.router(prefill=[prefiller], decode=[decoder], client_keys=KEYS)
    asking = {**key("a"), "endpoint-load-metrics-format": "JSON"}
    reply = await router.post(CHAT, json=chat(), headers=asking)
    names = {reply.headers[f"x-kvrouter-{leg}"] for leg in ("worker", "prefiller")}
    assert len(names) == 2 and all(re.fullmatch("worker-[0-9a-f]{8}", name) for name in names)
    assert names == {worker["opaque_name"] for worker in (await router.status())["workers"]}
    assert "endpoint-load-metrics-format" not in decoder.requests[0].headers
    assert (await router.get("/metrics", headers=key("a"))).status_code == 401
    await decoder.stop()
    await prefiller.stop()
    reader, _ = await router.connect(raw_post(chat(), "x-api-key: a", "connection: close"))
    failed = await reader.read()
    assert failed.startswith(b"HTTP/1.1 50") and b"127.0.0.1" not in failed
