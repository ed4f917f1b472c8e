"""What a client sends is what the worker gets, and the other way round."""

import asyncio
import gzip
import json
import re

import pytest
from msgspec import structs

from kvrouter.protocols.routes import ROUTES
from tests.support.stage import CHAT, chat, until

FORMS = [path for path in ROUTES if "audio" in path]
JSON_ROUTES = [path for path in (*ROUTES, "/v1/responses/resp_1/cancel") if path not in FORMS]
TRANSFER = {"do_remote_decode": True, "remote_host": "elsewhere.invalid"}


@pytest.mark.parametrize(
    "body",
    [
        b'{ "model":"m",\n"messages":[], "return_token_ids":true,"x_new":{"k":[1]}, "temperature":1.50e0}',
        b'{"model":"m","tools":[{"type":"function","function":{"name":"f"}}],"reasoning_effort":"xhigh"}',
        b'{"messages":[{"role":"user","content":"no model named, \\u00e9 \xc3\xa9"}]}',
        b'{"model":"m","messages":7,"stream":"maybe","max_tokens":-1e999,"cache_salt":[]}',
        b'\xef\xbb\xbf{"model":"m"}\r\n',
    ],
)
async def test_the_worker_gets_the_clients_bytes(stage, body):
    worker = await stage.worker()
    router = await stage.router(worker)
    assert (await router.post(CHAT + "?api-version=1", content=body)).status_code == 200
    assert [(seen.target, seen.body) for seen in worker.requests] == [(CHAT + "?api-version=1", body)]


async def test_every_inference_route_is_forwarded_and_counted_as_load(stage):
    worker = await stage.worker(lambda exchange: exchange.stall())
    router = await stage.router(worker)
    calls = [router.post(path, json={"model": "m"}) for path in JSON_ROUTES]
    calls += [router.post(path, data={"model": "m"}, files={"file": b"RIFF"}) for path in FORMS]
    pending = asyncio.gather(*calls, router.get("/v1/responses/resp_1"))
    await until(lambda: len(worker.requests) == len(calls) + 1)
    assert {seen.target for seen in worker.requests} == {*JSON_ROUTES, *FORMS, "/v1/responses/resp_1"}
    assert await router.metric("kvrouter_worker_in_flight_requests") == len(calls) + 1
    for seen in worker.requests:
        seen.reply({})
    assert {response.status_code for response in await pending} == {200}


async def test_admin_routes_never_reach_a_worker(stage):
    worker = await stage.worker()
    router = await stage.router(worker)
    for path in (
        "/v1/load_lora_adapter",
        "/v1/fault_tolerance/apply",
        "/inference/v1/abort_requests",
        "/reset_prefix_cache",
        "/sleep",
        "/collective_rpc",
        "/v1/chat/completions/render",
        "/v1/responses/%2e%2e/cancel",
        "/v1/responses/..%2fload_lora_adapter%3f/cancel",
        "/v1/responses/a%0d%0ab/cancel",
        "/v1/completions%0a",
        "/status",
    ):
        response = await router.post(path, json={"model": "m"})
        assert (path, response.status_code, response.json()["error"]["code"]) == (path, 404, 404)
    assert worker.requests == []


async def test_requests_go_to_a_worker_of_their_model(stage):
    first, second = await stage.worker(), await stage.worker(models=["other"])
    second.models.append({"id": "lora", "parent": "other", "root": "/adapters/lora"})
    router = await stage.router(first, second)
    for model in ("other", "lora", "m"):
        await router.post(CHAT, json=chat(model=model))
    await router.post(FORMS[0], data={"model": "other"}, files={"file": b"RIFF"})
    assert (len(first.requests), len(second.requests)) == (1, 3)
    assert first.requests[0].json["model"] == "m"


async def test_headers_pass_but_for_hop_by_hop_ones_and_the_routers_own(stage):
    async def script(exchange):
        headers = [("set-cookie", "a=1"), ("set-cookie", "b=2"), ("connection", "x-hop"), ("x-hop", "1")]
        exchange.reply(gzip.compress(b"hello"), 201, [*headers, ("content-encoding", "gzip")])

    worker = await stage.worker(script)
    router = await stage.router(worker)
    headers = {
        "x-custom": "1",
        "accept-encoding": "gzip",
        "x-request-id": "mine",
        "x-data-parallel-rank": "3",
        "connection": "x-private",
        "x-private": "1",
    }
    responses = [await router.post(CHAT, json=chat(), headers=headers) for _ in range(2)]
    first, second = (seen.headers for seen in worker.requests)
    assert first["x-custom"] == "1"
    assert not {"accept-encoding", "x-data-parallel-rank", "x-private", "connection"} & first.keys()
    assert len({"mine", first["x-request-id"], second["x-request-id"]}) == 3
    response = responses[0]
    assert (response.status_code, response.text, response.headers["content-encoding"]) == (
        201,
        "hello",
        "gzip",
    )
    assert response.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert "x-hop" not in response.headers


async def test_a_large_image_passes_and_a_body_over_the_limit_does_not(stage):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * (12 << 20)}}
    body = json.dumps(chat([image])).encode()
    worker = await stage.worker()
    router = await stage.router(worker, max_payload_size=len(body))
    assert (await router.post(CHAT, content=body)).status_code == 200

    async def chunked():
        yield body
        yield b" "

    for content in (body + b" ", chunked()):
        response = await router.post(CHAT, content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (413, 413)
    assert [seen.body for seen in worker.requests] == [body]


async def test_probes_carry_the_worker_key_and_clients_only_their_own(stage):
    worker = await stage.worker(key="k1")
    router = await stage.router(worker, api_key="k1")
    assert (await router.post(CHAT, json=chat(), headers={"authorization": "Bearer k1"})).status_code == 200
    assert (await router.post(CHAT, json=chat())).status_code == 401
    assert {probe.headers["authorization"] for probe in worker.probes} == {"Bearer k1"}


async def test_a_missing_worker_key_is_named(stage):
    router = await stage.router(await stage.worker(key="k1"), wait=False)
    assert (await router.post(CHAT, json=chat())).status_code == 503
    assert "--api-key" in (await router.status())["workers"][0]["problem"]


async def test_models_are_merged_with_all_their_fields(stage):
    workers = [await stage.worker(), await stage.worker(models=["m", "alias"])]
    router = await stage.router(*workers)
    assert (await router.get("/v1/models")).json() == {"object": "list", "data": workers[1].models}


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b'{"model":"nope"}', 404),
        (b'{"model":"m"', 400),
        (b"[]", 400),
        (b"", 400),
        (b'{"a":' + b"[" * 10**5, 400),
    ],
)
async def test_the_routers_errors_have_openais_shape(stage, body, status):
    worker = await stage.worker()
    response = await (await stage.router(worker)).post(CHAT, content=body)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert worker.requests == []


async def test_a_clients_transfer_params_are_stripped_on_every_route(stage):
    worker = await stage.worker()
    router = await stage.router(worker)
    hidden = {"kv_transfer_params": TRANSFER, "keep": 1.0}
    body = {
        "model": "m",
        "kv_transfer_params": TRANSFER,
        "ec_transfer_params": TRANSFER,
        "vllm_xargs": hidden,
        "sampling_params": {"extra_args": hidden},
    }
    for path in JSON_ROUTES:
        await router.post(path, json=body)
    clean = b'{"model":"m","vllm_xargs":{"keep":1.0},"sampling_params":{"extra_args":{"keep":1.0}}}'
    assert {re.sub(rb',"request_id":"\w+"', b"", seen.body) for seen in worker.requests} == {clean, b""}
    await router.post(CHAT, content=b'{"kv_transfer_params":1,"kv_transfer_param\\u0073":2,"a":[ 1 ]}')
    assert worker.requests[-1].body == b'{"a":[ 1 ]}'


async def test_transfer_params_are_stripped_from_a_form(stage):
    worker = await stage.worker()
    router = await stage.router(worker)
    options = {
        "files": {"file": b"\r\n--a\r\n"},
        "headers": {"content-type": "multipart/form-data; boundary=b"},
    }
    for extra in ('{"kv_transfer_params":"x","keep":1}', '{"keep":1}'):
        await router.post(FORMS[0], data={"model": "m", "vllm_xargs": extra}, **options)
    stripped, untouched = (seen.body for seen in worker.requests)
    assert stripped == untouched
    assert b'{"keep":1}' in untouched


async def test_a_stored_response_is_found_on_whichever_worker_has_it(stage):
    async def missing(exchange):
        exchange.reply({"error": {"message": "not here"}}, 404)

    workers = [*await stage.workers(4, missing), await stage.worker()]
    router = await stage.router(*workers)
    assert (await router.get("/v1/responses/resp_1")).status_code == 200
    assert (await router.post("/v1/responses", json={"previous_response_id": "resp_1"})).status_code == 200
    workers[-1].script = missing
    assert (await router.get("/v1/responses/resp_1")).json() == {"error": {"message": "not here"}}


async def test_a_draining_worker_serves_its_stored_responses_and_gets_no_new_ones(stage):
    async def names_it(exchange):
        exchange.reply({"id": exchange.json["request_id"] if exchange.body else "stored"})

    old, new = await stage.workers(2, names_it)
    router = await stage.router(old, new, policy="round_robin")
    made = (await router.post("/v1/responses", json={"input": "a"})).json()["id"]
    entry = router.workers[0].entry
    router.inner.servers.monitors[old.url].set_entry(structs.replace(entry, draining=True))
    replies = [await router.get(f"/v1/responses/{made}")]
    for fields in ({"previous_response_id": made}, {}, {}):
        replies.append(await router.post("/v1/responses", json={"input": "b", **fields}))
    assert [reply.headers["x-kvrouter-worker"] for reply in replies] == [old.url, old.url, new.url, new.url]
