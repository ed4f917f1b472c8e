"""Workers that come and go: by the config file, by DNS and by the admin API."""

import asyncio
import json
import signal
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from itertools import cycle

import pytest

from kvrouter.discovery import dns
from kvrouter.discovery.roster import Roster
from kvrouter.fleet.entry import Entry
from kvrouter.tasks import cancel_all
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


class Resolver:
    """Answers for the names under .test. An answer is a list of addresses, an error code, an event
    to wait for, or an iterator of those."""

    def __init__(self):
        self.answers = {}
        self.lookups = Counter()
        self._real = socket.getaddrinfo

    def __call__(self, host, *args, **options):
        if not str(host).endswith(".test"):
            return self._real(host, *args, **options)
        answer = self.answers[host]
        self.lookups[host] += 1
        if isinstance(answer, Iterator):
            answer = next(answer)
        if isinstance(answer, threading.Event):
            answer.wait()
            answer = socket.EAI_AGAIN
        if isinstance(answer, int):
            raise socket.gaierror(answer, "no answer")
        return [each for address in answer for each in self._real(address, *args, **options)]

    async def has_answered_often(self, host):
        enough = self.lookups[host] + 3 * dns.DENIALS_TO_DRAIN
        await until(lambda: self.lookups[host] > enough)


@pytest.fixture
def resolver(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", Resolver())
    monkeypatch.setattr(dns, "RESOLVE_SECONDS", 0.02)
    return socket.getaddrinfo


@pytest.mark.parametrize("failure", [socket.EAI_AGAIN, socket.EAI_FAIL])
async def test_a_dns_name_is_all_its_addresses_and_a_failed_lookup_changes_nothing(stage, resolver, failure):
    first = await stage.worker(host="127.0.0.2")
    second = await stage.worker(host="127.0.0.3", port=first.port)
    resolver.answers["fleet.test"] = ["127.0.0.2"]
    router = await stage.router(worker_urls=[f"dns+http://fleet.test:{first.port}"])
    resolver.answers["fleet.test"] = ["127.0.0.2", "127.0.0.3"]
    await fleet_is(router, **{first.url: "colocated", second.url: "colocated"})
    resolver.answers["fleet.test"] = failure
    await resolver.has_answered_often("fleet.test")
    assert [worker.entry.draining for worker in router.workers] == [False, False]
    resolver.answers["fleet.test"] = ["127.0.0.3"]
    await fleet_is(router, **{second.url: "colocated"})


@pytest.mark.parametrize("denial", [socket.EAI_NONAME, socket.EAI_NODATA])
async def test_a_name_that_stays_gone_is_drained_and_one_that_flickers_is_not(
    stage, resolver, caplog, denial
):
    worker = await stage.worker()
    resolver.answers["fleet.test"] = cycle([["127.0.0.1"], denial, denial])
    router = await stage.router(worker_urls=[f"dns+http://fleet.test:{worker.port}"])
    await resolver.has_answered_often("fleet.test")
    assert "drained" not in caplog.text and not router.workers[0].entry.draining
    # A resolver's failures in between do not save it.
    resolver.answers["fleet.test"] = cycle([denial, socket.EAI_AGAIN])
    await fleet_is(router)
    assert caplog.text.count("fleet.test has no address, so its workers are drained") == 1
    resolver.answers["fleet.test"] = ["127.0.0.1"]
    await fleet_is(router, **{worker.url: "colocated"})


async def test_slow_names_delay_no_other_and_a_dropped_name_goes_at_once(stage, resolver):
    stuck = threading.Event()
    stage.stack.callback(stuck.set)
    # More of them than asyncio's own pool ever has threads.
    resolver.answers = {f"slow{number}.test": stuck for number in range(40)} | {"quick.test": ["127.0.0.2"]}
    roster = Roster(lambda wanted: None)
    source = dns.Dns(roster)
    source.names = [Entry(f"dns+http://{host}:8000") for host in resolver.answers]
    stage.stack.push_async_callback(cancel_all, [asyncio.create_task(source.run())])
    await until(lambda: list(roster.wanted) == ["http://127.0.0.2:8000"])
    resolver.answers["quick.test"] = ["127.0.0.3"]
    await until(lambda: list(roster.wanted) == ["http://127.0.0.3:8000"])
    source.names = source.names[:-1]
    await until(lambda: not roster.wanted)
    assert resolver.lookups["slow0.test"] == 1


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
    router.inner.guard.operator_host = "0.0.0.0"  # as if; tests listen on loopback alone
    assert "needs --admin-key" in (await router.get(f"{router.operator_url}/admin/workers")).text
