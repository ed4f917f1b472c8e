"""What a replica does with load reports and admin changes that it did not expect."""

import json

import msgspec
import pytest

from kvrouter.config.load import load_settings
from kvrouter.doctor.examination import examine
from kvrouter.fleet.flight import Leg
from kvrouter.scheduling import peers
from tests.replicas.admin import add_worker, has_worker, sync
from tests.support.stage import until

CHANNEL, ROSTER = "kvrouter:v1:load:0", "kvrouter:v1:roster"
REQUEST = [100, 0.1, True, None, None, None, 0, 60.0, True]


def load(*added, **fields):
    """One request that runs, and one that waits."""
    flight = [[*REQUEST, *added], 1, next(iter(Leg)).value, True, 100, 100.0, 0, None, "", *added]
    return {"flights": [flight], "claims": [[REQUEST, 0.5, False, *added]], **fields}


def send(redis, replica, workers, **fields):
    redis.client.publish(CHANNEL, msgspec.msgpack.encode({"replica": replica, "workers": workers, **fields}))


@pytest.fixture
async def router(stage, redis, monkeypatch):
    # A test sends each report once, so it must not grow old before the test has looked.
    monkeypatch.setattr(peers, "CLAIM_SECONDS", 600)
    monkeypatch.setattr(peers, "FORGET_SECONDS", 600)
    router = await stage.router(await stage.worker(), redis_url=redis.url)
    await until(lambda: redis.client.pubsub_channels())
    return router


async def test_a_report_with_added_fields_is_read(router, redis):
    (worker,) = router.workers
    send(redis, "later", {worker.name: load("added", colour="red")}, shape="round")
    await until(lambda: worker.flights and worker.claims)
    assert not any((await router.status())["dropped_load_reports"].values())


async def test_another_replicas_embeddings_are_not_taken_for_streams(router, redis):
    (worker,) = router.workers
    report = load()
    report["flights"][0][0][-1] = False
    send(redis, "other", {worker.name: report})
    await until(lambda: worker.flights)
    assert [flight.request.generates for flight in worker.flights] == [False]


async def test_a_report_on_another_process_at_a_workers_url_adds_no_load(router, redis):
    (worker,) = router.workers
    send(redis, "elsewhere", {worker.name: load(started=2000.0)})
    send(redis, "here", {worker.name: load(started=1000.0)})
    await router.reaches(2, "kvrouter_other_replicas")
    assert (len(worker.flights), len(worker.claims)) == (1, 1)


async def test_dropped_reports_are_logged_once_and_counted(router, redis, monkeypatch, caplog):
    monkeypatch.setattr(peers, "MAX_PEERS", 1)
    (worker,) = router.workers
    for junk in (b"\xc1", b"text", msgspec.msgpack.encode({"replica": 1})):
        redis.client.publish(CHANNEL, junk)
    send(redis, "of another fleet", {"http://127.0.0.1:1": load()})
    for replica in "abc":
        send(redis, replica, {worker.name: load()})

    async def counted():
        return (await router.status())["dropped_load_reports"] == {"unreadable": 3, "too_many_replicas": 2}

    await until(counted)
    assert caplog.text.count("load report is dropped") == 2


async def test_an_unreadable_change_is_shown_and_kept_and_stops_no_other(stage, router, redis, caplog):
    stored, added = await stage.workers(2)
    unreadable = {
        b"http://127.0.0.1:1": b"junk",
        b"http://127.0.0.1:2": b'{"at": 1, "added": true, "fields": {"colour": "red"}}',
        b"\xff": b'{"at": 1}',
    }
    readable = {stored.url: json.dumps({"at": 1, "added": True, "later": "field"})}
    redis.client.hset(ROSTER, mapping=unreadable | readable)
    assert await add_worker(router, added)
    await sync(router)
    assert has_worker(router, stored)
    assert (await router.status())["unreadable_admin_changes"] == 3
    assert caplog.text.count("cannot be read") == 3
    assert unreadable.items() <= redis.client.hgetall(ROSTER).items()


async def test_a_user_without_channels_is_told_which_it_needs(stage, redis, caplog):
    redis.client.execute_command("ACL", "SETUSER", "router", "on", ">secret", "~*", "+@all")
    url = redis.url.replace("//", "//router:secret@")
    worker = await stage.worker()
    router = await stage.router(worker, redis_url=url)

    async def says(words):
        return words in (await router.status())["load_sharing"]

    await until(lambda: says(f"&{CHANNEL}"))
    assert caplog.text.count(f"&{CHANNEL}") == 1
    finding = await anext(examine(load_settings({"worker_urls": [worker.url], "redis_url": url}, {}, None)))
    assert finding.verdict == "FAIL"
    assert f"&{CHANNEL}" in finding.text
    redis.client.execute_command("ACL", "SETUSER", "router", f"&{CHANNEL}")

    async def works():
        return (await router.status())["load_sharing"] == "on"

    await until(works)
