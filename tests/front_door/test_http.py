"""HTTP/1.1 as clients other than the usual libraries speak it."""

import asyncio

import pytest

from tests.support.scripted import DONE, token
from tests.support.stage import CHAT, chat, raw_post


@pytest.fixture
async def served(stage):
    worker = await stage.worker()
    return await stage.router(worker), worker.requests


async def test_pipelined_requests_are_answered_in_order_even_after_one_that_is_refused(served):
    router, seen = served
    requests = [
        raw_post(chat("a", stream=True)),
        raw_post(chat(), path="/nowhere"),
        b"HEAD /health HTTP/1.1\r\n\r\n",
    ]
    reader, _ = await router.connect(b"".join(requests) + raw_post(chat("b"), "connection: close"))
    replies = (await reader.read()).split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"200", b"404", b"200", b"200"]
    assert replies[0].endswith(b"0\r\n\r\n") and replies[2].endswith(b"\r\n\r\n")
    assert [each.json["messages"][0]["content"] for each in seen] == ["a", "b"]


async def test_a_request_may_come_byte_by_byte(served):
    router, seen = served
    reader, writer = await router.connect()
    for byte in raw_post(chat(), "x-a: b", "connection: close", path=CHAT + "?q=1"):
        writer.write(bytes([byte]))
        await asyncio.sleep(0.001)
    assert (await reader.read()).startswith(b"HTTP/1.1 200")
    assert (seen[0].target, seen[0].headers["x-a"], seen[0].json) == (CHAT + "?q=1", "b", chat())


async def test_an_http_1_0_stream_is_not_chunked(served):
    reader, _ = await served[0].connect(raw_post(chat(stream=True)).replace(b"HTTP/1.1", b"HTTP/1.0"))
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert b"connection: close" in head and body == token() + DONE


async def test_a_client_that_closes_gets_its_refusal_after_a_long_upload(served):
    reader, writer = await served[0].connect(raw_post(bytes(12 << 20), "connection: close", path="/nowhere"))
    await writer.drain()
    assert (await reader.read()).startswith(b"HTTP/1.1 404")


@pytest.mark.parametrize("header", ["Connection", "Proxy-Connection"])
async def test_an_offer_of_http_2_is_ignored_and_its_body_kept(served, header):
    router, seen = served
    reader, writer = await router.connect()
    for _ in range(2):
        writer.write(raw_post(chat(), f"{header}: Upgrade, HTTP2-Settings", "Upgrade: h2c"))
        assert (await reader.readuntil(b"]}")).startswith(b"HTTP/1.1 200")
    assert [each.json for each in seen] == [chat()] * 2


@pytest.mark.parametrize(
    "data",
    [
        b"nonsense\r\n\r\n",
        b"CONNECT x:1 HTTP/1.1\r\n\r\n",
        raw_post(chat(), "content-length: 1"),
        raw_post(chat(), "transfer-encoding: chunked"),
        raw_post(chat(), "x-a: b\nx-c: d"),
    ],
    ids=["no request", "a tunnel", "two lengths", "a length and chunks", "a bare line feed"],
)
async def test_what_a_proxy_in_front_might_frame_otherwise_is_refused(served, data):
    router, seen = served
    reader, _ = await router.connect(data)
    assert ((await reader.read())[:12], seen) == (b"HTTP/1.1 400", [])


async def test_a_wrong_method_is_a_405(served):
    reply = await served[0].get(CHAT)
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
