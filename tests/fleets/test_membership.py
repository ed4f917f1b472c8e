"""Workers that come and go: by the config file, by DNS and by the admin API."""

import json
import signal
import socket

import pytest

from kvrouter.discovery import dns
from tests.support.scripted import DONE, token
from tests.support.stage import CHAT, chat, raw_post, until


async def fleet_is(router, **expected):
    """By URL, the role of each worker that takes requests, or "draining"."""

    async def reached():
        workers = (await router.status())["workers"]
        return {
            w["url"]: "draining" if w["draining"] else w["healthy"] and w["role"] for w in workers
        } == expected

    await until(reached)


async def begins(exchange):
    exchange.start_stream()
    exchange.write(token())


async def test_the_file_is_reloaded_a_bad_one_refused_and_a_dropped_worker_drained(stage, serve, tmp_path):
    old, new = await stage.worker(begins), await stage.worker()
    router, path = await serve([], config=f"worker_urls: [{old.url}]"), tmp_path / "kvrouter.yaml"
    reader, _ = await router.connect(raw_post(chat(stream=True)))
    await until(lambda: old.requests)
    path.write_text("workers: [")
    await until(lambda: "The config is refused" in router.log)
    path.write_text(
        json.dumps(
            {"worker_urls": [new.url], "client_keys": [{"key": "k", "tenant": "t"}], "log_level": "debug"}
        )
    )
    await fleet_is(router, **{old.url: "draining", new.url: "colocated"})
    assert "only with a restart: log_level" in router.log
    assert [
        (await router.post(CHAT, json=chat(), headers={"x-api-key": key})).status_code for key in "xk"
    ] == [401, 200]
    old.requests[0].write(DONE)
    old.requests[0].write(b"")
    await reader.readuntil(DONE)
    await fleet_is(router, **{new.url: "colocated"})
    path.write_text(f"worker_urls: [{new.url}]")
    await until(lambda: "only a restart can remove all client_keys" in router.log)


@pytest.mark.parametrize("processes", [1, 2])
async def test_sighup_reloads_even_an_unchanged_file(stage, serve, processes):
    router = await serve([await stage.worker()], "--processes", processes)
    router.process.send_signal(signal.SIGHUP)
    await until(lambda: "The config is reloaded" in router.log)
    assert await router.ready()


async def test_a_dns_name_is_all_its_addresses_and_a_failed_lookup_changes_nothing(stage, monkeypatch):
    first = await stage.worker(host="127.0.0.2")
    second, addresses, lookups = await stage.worker(host="127.0.0.3", port=first.port), ["127.0.0.2"], []
    real = socket.getaddrinfo

    def resolve(host, *args, **options):
        if host != "fleet.test":
            return real(host, *args, **options)
        lookups.append(host)
        if not addresses:
            raise socket.gaierror("no answer")
        return [each for address in addresses for each in real(address, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(dns, "RESOLVE_SECONDS", 0.02)
    router = await stage.router(worker_urls=[f"dns+http://fleet.test:{first.port}"])
    addresses.append("127.0.0.3")
    await fleet_is(router, **{first.url: "colocated", second.url: "colocated"})
    addresses.clear()
    lookups.clear()
    await until(lambda: len(lookups) > 3)
    assert [worker.entry.draining for worker in router.workers] == [False, False]
    addresses.append("127.0.0.3")
    await fleet_is(router, **{second.url: "colocated"})


async def test_the_admin_api_changes_every_replica_and_outlives_them_and_a_flush(stage, serve, redis):
    listed, added = await stage.workers(2)
    first, second = [await serve([listed]) for _ in range(2)]

    async def change(method, expected, **options):
        reply = await first.http.request(method, f"{first.operator_url}/admin/workers", **options)
        assert (reply.status_code, reply.json()["shared"]) == (200, True)
        await fleet_is(second, **expected)

    await change(
        "POST",
        {listed.url: "colocated", added.url: "decode"},
        json={"url": added.url + "/v1", "role": "decode"},
    )
    await change(
        "POST", {listed.url: "draining", added.url: "decode"}, json={"url": listed.url, "draining": True}
    )
    for _ in range(4):
        await second.post(CHAT, json=chat())
    assert (len(listed.requests), len(added.requests)) == (0, 4)
    await change(
        "POST",
        {listed.url: "any", added.url: "decode"},
        json={"url": listed.url, "draining": False, "role": "any"},
    )
    await change("DELETE", {added.url: "decode"}, params={"url": listed.url})
    redis.client.flushall()
    await until(lambda: redis.client.hlen("kvrouter:v1:roster") == 2)
    for router in (first, second):
        await router.kill()
    await fleet_is(await first.start(), **{added.url: "decode"})


@pytest.mark.parametrize(
    ("flags", "options", "status"),
    [
        ({}, {"json": {"url": "ftp://x"}}, 400),
        ({}, {"json": {"url": "http://127.0.0.1:1", "role": "boss"}}, 400),
        ({}, {"json": {"url": "http://127.0.0.1:1", "colour": "red"}}, 400),
        ({}, {"json": {"url": "http://127.0.0.300:1"}}, 400),
        ({}, {"json": {"url": "http://127.0.0.1:1", "draining": True}}, 404),
        ({}, {"content": b"[" * 70_000}, 413),
        ({}, {"headers": {"origin": "http://site.test"}}, 403),
        ({}, {"headers": {"host": "site.test"}}, 403),
        ({"admin_key": "k"}, {"headers": {"authorization": "Bearer x"}}, 401),
        (
            {"admin_key": "k"},
            {"headers": {"authorization": "Bearer k", "host": "site.test"}, "json": {}},
            400,
        ),
    ],
)
async def test_the_admin_api_refuses_bad_changes_and_strangers(stage, flags, options, status):
    router = await stage.router(await stage.worker(), **flags)
    reply = await router.post(f"{router.operator_url}/admin/workers", **options)
    assert (reply.status_code, reply.json()["error"]["code"], len(router.workers)) == (status, status, 1)


async def test_off_loopback_the_admin_api_needs_a_key(stage):
    router = await stage.router(await stage.worker())
    router.inner._settings.prometheus_host = "0.0.0.0"  # as if; tests listen on loopback alone
    assert "needs --admin-key" in (await router.get(f"{router.operator_url}/admin/workers")).text
