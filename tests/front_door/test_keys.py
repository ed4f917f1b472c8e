"""Client keys, tenants and TLS."""

import asyncio
import ssl

import httpx
import openai
import pytest

from kvrouter import SLO
from kvrouter.protocols.routes import ROUTES
from tests.proxy.test_targets import Spy
from tests.support.certificates import Certificates
from tests.support.scripted import ScriptedWorker
from tests.support.stage import CHAT, chat, raw_post, until

CONFIG = """
slo_classes:
  gold: {ttft_ms: 500, tpot_ms: 20, priority: 1}
  basic: {ttft_ms: 3000}
client_keys:
- {key: secret-a, tenant: a, slo_class: basic}
- {key: secret-a2, tenant: a, max_concurrent_requests: 2}
- {key: secret-b, tenant: b, slo_class: Gold}
- {key: secret-c, tenant: c, requests_per_second: 0.01}
"""


def key(name):
    return {"authorization": f"Bearer secret-{name}"}


async def test_every_forwarded_route_needs_a_key_and_only_then_gets_the_workers(stage, serve, redis):
    worker = await stage.worker(key="secret-worker")
    router = await serve([worker], "--api-key", "secret-worker", "--log-level", "debug", config=CONFIG)
    routes = [("POST", path) for path in (*ROUTES, "/v1/responses/r/cancel")]
    routes += [("GET", path) for path in ("/v1/responses/r", "/v1/models", "/metrics")]
    for headers in ({}, key("wrong"), key("worker"), {"authorization": "Basic secret-a"}):
        for method, path in routes:
            reply = await router.http.request(method, path, json=chat(), headers=headers)
            assert (path, reply.status_code, reply.headers["www-authenticate"]) == (path, 401, "Bearer")
    assert worker.requests == []
    for headers in (key("a"), {"x-api-key": "secret-a"}, {"authorization": "bearer  secret-a"}):
        assert (await router.post(CHAT, json=chat(), headers=headers)).status_code == 200
        assert [v for v in worker.requests[-1].headers.values() if "secret" in v] == ["Bearer secret-worker"]
    async with openai.AsyncOpenAI(base_url=router.url + "/v1", api_key="wrong") as client:
        with pytest.raises(openai.AuthenticationError):
            await client.models.list()
    stored = [redis.client.lrange(name, 0, -1) for name in redis.client.keys("*:log")]
    assert stored and "secret" not in f"{router.log} {await router.status()} {stored}"


@pytest.mark.parametrize(
    ("name", "headers", "slo"),
    [
        ("a", {}, SLO(ttft=3)),
        ("a", {"x-slo-class": "gold"}, SLO(ttft=3)),
        ("a", {"x-slo-ttft-ms": "1", "x-slo-tpot-ms": "1"}, SLO(ttft=3)),
        ("a", {"x-slo-ttft-ms": "9000"}, SLO(ttft=9)),
        ("b", {}, SLO(ttft=0.5, tpot=0.02, priority=1)),
        ("b", {"x-slo-class": "basic"}, SLO(ttft=3, tpot=0.02)),
    ],
)
async def test_nothing_lifts_a_request_above_its_keys_class(stage, tmp_path, name, headers, slo):
    (path := tmp_path / "config.yaml").write_text(CONFIG)
    spy, worker = Spy(), await stage.worker()
    router = await stage.router(worker, policy=spy, config=path)
    await router.post(CHAT, json=chat(priority=-5), headers={**key(name), **headers, "x-vllm-priority": "-5"})
    assert [request.slo for request in spy.seen] == [slo]
    assert "priority" not in f"{worker.requests[0].json} {worker.requests[0].headers}"


async def test_a_key_over_its_limits_gets_429_and_others_do_not(stage, serve):
    worker = await stage.worker(
        lambda exchange: exchange.stall() if b"hold" in exchange.body else ok(exchange)
    )

    async def ok(exchange):
        exchange.reply({})

    router = await serve([worker], config=CONFIG)

    async def statuses(*names):
        replies = [await router.post(CHAT, json=chat(), headers=key(name)) for name in names]
        return [(reply.status_code, "retry-after" in reply.headers) for reply in replies]

    held = [await router.connect(raw_post(chat("hold"), "authorization: Bearer secret-a2")) for _ in range(2)]
    await until(lambda: len(worker.requests) == 2)
    assert await statuses("a2", "a", "c", "c") == [(429, True), (200, False), (200, False), (429, True)]
    held[0][1].close()
    await router.reaches(1, "kvrouter_worker_in_flight_requests")
    assert await statuses("a2") == [(200, False)]


@pytest.mark.parametrize("slo", ["", "slo_ttft_ms: 600000"], ids=["no SLO", "an SLO"])
async def test_a_tenant_that_floods_does_not_starve_another(stage, serve, slo):
    worker = await stage.worker(lambda exchange: exchange.stall(), blocks=4000)
    config = f"client_keys: [{{key: a, tenant: a}}, {{key: b, tenant: b}}]\n{slo}"
    router = await serve([worker], config=config)

    def send(tenant, number):
        body = chat(f"{tenant}{number} " * 10_000, stream=True, user=tenant)
        return router.connect(raw_post(body, f"authorization: Bearer {tenant}"))

    async def arrived(count):
        status = await router.status()
        return status["waiting_requests"] + len(worker.requests) == count

    clients = [await send("a", number) for number in range(40)]
    await until(lambda: arrived(40))
    clients.append(await send("b", 0))
    await until(lambda: arrived(41))
    answered = 0
    while "b" not in (order := [seen.json["user"] for seen in worker.requests]):
        for seen in worker.requests[answered:]:
            seen.reply({}, headers=[("connection", "close")])
        answered = len(order)
        await until(lambda: len(worker.requests) > len(order))
    assert order.index("b") < 10


async def test_one_tenant_cannot_take_all_the_open_bytes(stage, serve):
    worker = await stage.worker(lambda exchange: exchange.stall())
    router = await serve([worker], "--max-open-bytes", 100_000, config=CONFIG)
    body = chat("x" * 30_000)
    clients = [await router.connect(raw_post(body, f"x-api-key: secret-{name}")) for name in "ab"]
    await until(lambda: len(worker.requests) == len(clients))
    assert (await router.post(CHAT, json=body, headers=key("a2"))).status_code == 429
    never_fits = await router.post(CHAT, json=chat("x" * 60_000), headers=key("c"))
    assert (never_fits.status_code, "limit of 50000 bytes" in never_fits.text) == (413, True)


async def test_the_workers_key_is_needed_on_every_route_and_lent_to_nobody(stage):
    worker = await stage.worker(key="secret-worker")
    router = await stage.router(worker, api_key="secret-worker")
    routes = [("POST", path) for path in ROUTES] + [("GET", "/v1/models"), ("GET", "/metrics")]
    for headers in ({}, key("wrong"), {"authorization": "Bearer"}):
        replies = [await router.http.request(*route, json=chat(), headers=headers) for route in routes]
        assert {reply.status_code for reply in replies} == {401}
    assert worker.requests == []
    for headers in (key("worker"), {"x-api-key": "secret-worker"}):
        assert (await router.post("/invocations", json=chat(), headers=headers)).status_code == 200
        assert "cache_salt" not in worker.requests[-1].json


async def test_a_new_workers_key_replaces_the_old_one_with_no_restart(stage, serve, tmp_path):
    worker = await stage.worker(key="secret-old")
    router = await serve([worker], config="api_key: secret-old")
    worker.key = "secret-new"
    await router.reaches(0, "kvrouter_worker_up")
    (tmp_path / "kvrouter.yaml").write_text("api_key: secret-new")
    await router.reaches(1, "kvrouter_worker_up")
    replies = [await router.post(CHAT, json=chat(), headers=key(name)) for name in ("old", "new")]
    assert [reply.status_code for reply in replies] == [401, 200]


@pytest.mark.parametrize("emptied", ["client_keys: []", "client_keys:\n# - {key: secret-a, tenant: a}"])
async def test_revoking_the_last_key_admits_nobody_even_after_a_restart(stage, serve, tmp_path, emptied):
    worker = await stage.worker()
    router = await serve([worker], config="client_keys: [{key: secret-a, tenant: a}]")
    (path := tmp_path / "kvrouter.yaml").write_text("chat_template: ~no-such-user/chat.jinja")
    await until(lambda: "The config is refused" in router.log)
    path.write_text(emptied)
    await until(lambda: "The config is reloaded" in router.log)
    for each in (router, await serve([worker], config=emptied)):
        for headers in ({}, key("a")):
            assert (await each.post(CHAT, json=chat(), headers=headers)).status_code == 401


async def test_tls_to_clients_and_to_workers(stage, tmp_path):
    files, worker = Certificates(tmp_path), ScriptedWorker()
    worker.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    worker.tls.load_cert_chain(files.cert, files.key)
    stage.stack.push_async_callback((await worker.start()).stop)
    own = {"tls_cert_path": files.cert, "tls_key_path": files.key}
    router = await stage.router(worker, wait=False, ca_cert_path=files.ca, **own)
    async with httpx.AsyncClient(verify=ssl.create_default_context(cafile=files.ca), trust_env=False) as http:
        await until(lambda: router.workers[0].healthy)
        assert router.url.startswith("https:")
        assert (await http.post(router.url + CHAT, json=chat())).json() == {"choices": [{"text": "x"}]}
    distrustful = await stage.router(worker, wait=False)

    async def refused():
        return "CERTIFICATE_VERIFY_FAILED" in str(await distrustful.status()) or await asyncio.sleep(0.05)

    await until(refused)
    assert len(worker.requests) == 1
