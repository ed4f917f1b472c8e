"""What a client may send, how it may spell it, and how long it may take."""

import asyncio
import gzip
import json
import resource
import socket
import time
import zlib

import pytest

from kvrouter.http import connection
from tests.support.scripted import token
from tests.support.stage import CHAT, chat, raw_post, until

BODY = json.dumps(chat("x" * 5000)).encode()


def head(*lines):
    return "\r\n".join([f"POST {CHAT} HTTP/1.1", "host: x", *lines, "", ""]).encode()


def chunked(*chunks):
    return b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)


async def status(router, data):
    reader, writer = await router.connect(data)
    try:
        return int((await reader.readline()).split()[1])
    finally:
        writer.close()


async def test_chunked_expected_and_compressed_bodies_reach_the_worker_plain(stage, serve):
    worker = await stage.worker()
    router = await serve([worker])
    requests = [
        head("transfer-encoding: chunked") + chunked(BODY[:7], BODY[7:]) + b"0\r\nx-late: 1\r\n\r\n",
        raw_post(gzip.compress(BODY), "content-encoding: GZIP"),
        raw_post(gzip.compress(BODY[:9]) + gzip.compress(BODY[9:]), "content-encoding: gzip"),
        raw_post(zlib.compress(BODY), "content-encoding: deflate"),
    ]
    assert [await status(router, data) for data in requests] == [200] * 4
    reader, writer = await router.connect(head(f"content-length: {len(BODY)}", "expect: 100-continue"))
    assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
    writer.write(BODY)
    assert b" 200 " in await reader.readline()
    assert [seen.body for seen in worker.requests] == [BODY] * 5
    assert {name for seen in worker.requests for name in seen.headers} == {
        "host",
        "content-length",
        "x-request-id",
    }


async def test_what_is_over_a_limit_is_refused_without_waiting_for_the_rest(stage, serve):
    worker = await stage.worker()
    router = await serve([worker], "--max-payload-size", 1_000_000)
    before = await router.metric("process_resident_memory_bytes")
    bomb = gzip.compress(bytes(1 << 20)) * 500
    refusals = [
        (413, head("content-length: 1000001", "expect: 100-continue")),
        (413, head("transfer-encoding: chunked") + chunked(bytes(1_000_001))),
        (413, raw_post(bomb, "content-encoding: gzip")),
        (400, raw_post(gzip.compress(BODY)[:-9], "content-encoding: gzip")),
        (400, raw_post(BODY, "content-encoding: gzip")),
        (415, raw_post(BODY, "content-encoding: br")),
        (400, raw_post(b'{"a":' + b"[" * 128 + b"]" * 128 + b"}")),
        (431, head("x-long: " + "x" * 70_000)[:-4]),
        (431, raw_post(BODY, "x-long: " + "x" * 70_000)),
    ]
    assert [await status(router, data) for _, data in refusals] == [code for code, _ in refusals]
    assert worker.requests == []
    assert await router.metric("process_resident_memory_bytes") < before + len(bomb) * 100
    allowed = b'{"a":' + b"[" * 127 + b"]" * 127 + b',"text":"\\"' + b"[" * 500 + b'"}'
    assert await status(router, raw_post(allowed)) == 200
    assert "Traceback" not in router.log


async def test_a_body_of_millions_of_values_is_refused_unparsed(stage):
    router = await stage.router(await stage.worker())
    reply = await router.post(CHAT, content=b"{" + b'"":0,' * (1 << 21) + b'"":0}')
    assert (reply.status_code, "commas and colons" in reply.text) == (400, True)


async def test_a_router_that_is_out_of_sockets_blames_no_worker(stage, serve):
    router = await serve(await stage.workers(2))
    reader, writer = await router.connect(b"GET /health HTTP/1.1\r\n\r\n")
    await reader.readuntil(b"}")
    limits = resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    writer.write(raw_post(BODY))
    assert b"too many connections" in await reader.readuntil(b"}}")
    resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE, limits)
    assert await router.metric("kvrouter_worker_up") == 2


async def test_open_bytes_are_capped_and_given_back(stage, serve):
    worker = await stage.worker(lambda exchange: exchange.stall())
    router = await serve([worker], "--max-open-bytes", 5 * len(BODY) // 2)
    clients = [await router.connect(raw_post(BODY)) for _ in range(2)]
    await until(lambda: len(worker.requests) == 2)
    assert await status(router, head(f"content-length: {len(BODY)}")) == 429
    assert await status(router, head("transfer-encoding: chunked") + chunked(BODY)) == 429
    clients[0][1].close()
    await router.reaches(1, "kvrouter_worker_in_flight_requests")
    clients.append(await router.connect(raw_post(BODY)))
    await until(lambda: len(worker.requests) == 3)


@pytest.mark.parametrize("sent", [head()[:-2], raw_post(BODY)[:-1]], ids=len)
async def test_a_request_that_never_ends_gets_408(stage, monkeypatch, sent):
    router = await stage.router(await stage.worker(), idle_timeout_secs=0.1)
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.1)
    assert await status(router, sent) == 408


@pytest.mark.parametrize("sent", [b"", b"\r\n"], ids=len)
async def test_a_connection_that_is_never_used_closes_in_silence(stage, monkeypatch, sent):
    router = await stage.router(await stage.worker())
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.1)
    reader, _ = await router.connect(sent)
    assert await reader.read() == b""


async def test_an_idle_connection_outlasts_a_load_balancers_ten_minutes():
    class Handler:
        async def handle(self, exchange):
            exchange.reply(200, [], b"ok")

    connections = set()
    near, far = socket.socketpair()
    transport, served = await asyncio.get_running_loop().connect_accepted_socket(
        lambda: connection.ClientConnection(Handler(), connections), far
    )
    reader, writer = await asyncio.open_connection(sock=near)
    writer.write(b"GET / HTTP/1.1\r\n\r\n")
    await reader.readuntil(b"ok")
    served.check(time.monotonic() + 620, 120, 1800)
    assert not transport.is_closing()
    served.check(time.monotonic() + 700, 120, 1800)
    assert await reader.read() == b""
    writer.close()


async def test_a_reader_that_stops_is_dropped_and_its_work_aborted(stage, serve):
    async def endless(exchange):
        exchange.start_stream()
        while True:
            exchange.write(token("x" * 60_000))
            await exchange.writer.drain()

    worker = await stage.worker(endless)
    router = await serve([worker], "--idle-timeout-secs", 1, "--stall-timeout-secs", 0.2)
    client = await router.connect(raw_post(chat(stream=True)))
    await router.reaches(1, "kvrouter_requests_total", status="499")
    await until(worker.requests[0].writer.is_closing)
    assert (await router.metric("kvrouter_worker_up"), len(worker.requests)) == (1, 1)
    client[1].close()


async def test_no_spelling_of_a_path_reaches_another_route(stage, serve):
    worker = await stage.worker()
    router = await serve([worker])
    spellings = [
        *("//sleep", "/./sleep", "/%73leep", "/SLEEP", "http://x/sleep", "/v1/completions/../../sleep"),
        *("/v1/completions/%2e%2e/%2e%2e/sleep", "/v1/completions;/../sleep", "/v1/completions%00/sleep"),
        *(
            "/v1/completions%3f/../sleep",
            "/v1/responses/..%5c..%5csleep/cancel",
            "/v1/responses/%252e/cancel",
        ),
        *(
            "/v1/responses/../cancel",
            "/v1/responses/a%20HTTP/cancel",
            "/v1/responses/a%0a/cancel",
            "/v1//completions",
        ),
    ]
    assert {await status(router, raw_post(BODY, path=path)) for path in spellings} == {404}
    for path in (
        "/v1/%63ompletions",
        "/v1%2fcompletions",
        "http://x/v1/completions",
        "/v1/completions#/../sleep",
    ):
        assert await status(router, raw_post(BODY, path=path)) == 200
    assert {seen.target for seen in worker.requests} == {"/v1/completions"}


async def test_no_repeated_or_escaped_key_lets_a_transfer_parameter_through(stage, serve):
    worker = await stage.worker()
    router = await serve([worker])
    plain, escaped = (
        b'"kv_transfer_params":{"remote_host":"h"}',
        b'"\\u006Bv\\u005Ftransfer_params":{"remote_host":"h"}',
    )
    for hidden in (plain, escaped):
        for shape in (
            b'{%b,"kv_transfer_params":null}',
            b'{"vllm_xargs":{%b},"vllm_xargs":{}}',
            b'{"vllm_xargs":{},"vllm_\\u0078args" : {%b}}',
            b'{"sampling_params":{"extra_args":{%b},"extra_args":1}}',
            b"\xef\xbb\xbf {%b}",
        ):
            assert await status(router, raw_post(shape % hidden)) == 200
    assert await status(router, raw_post(("{%s}" % plain.decode()).encode("utf-16"))) == 400  # noqa: UP031
    assert len(worker.requests) == 10
    assert not any(b"remote_host" in seen.body for seen in worker.requests)


async def test_a_policy_that_fails_is_bypassed_for_that_decision_alone(stage, serve, install):
    install(
        "policies",
        "picky",
        "Picky",
        "from kvrouter import Policy\n"
        "class Picky(Policy):\n"
        "    def choose(self, request, workers):\n"
        "        return {1: workers[1], 2: 'nonsense'}[request.max_tokens]\n",
    )
    workers = await stage.workers(2)
    router = await serve(workers, "--policy", "picky")
    router.policy_may_fail = True
    for limit in (3, 1, 2, 1):
        assert (await router.post(CHAT, json=chat(max_tokens=limit))).status_code == 200
    assert [[seen.json["max_tokens"] for seen in worker.requests] for worker in workers] == [[3, 2], [1, 1]]
    assert await router.metric("kvrouter_policy_failures_total") == 2
    assert router.log.count("The policy failed") == 1
