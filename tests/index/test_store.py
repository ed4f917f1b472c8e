"""The index in a real redis-server."""

import signal

import msgspec
import pytest

from kvrouter.index import store, tiers
from tests.support.scripted import CLEARED, labels, removed, stored
from tests.support.stage import ids, prompt_of, until
from tests.support.stored import key, stored_blocks

X, Y = ids(2001, 1), ids(2001, 2)


def count(redis, worker):
    return len(stored_blocks(redis.client, worker))


async def stored_once(stage, redis, *events, **options):
    """A worker whose events a router has followed, and has then stopped."""
    worker = await stage.worker(events=options)
    router = await stage.router(worker, redis_url=redis.url)
    await worker.publisher.publish(*events, seq=70)
    await until(lambda: router.workers[0].cache.state.seq == 70)
    await router.stop()
    return worker


async def test_a_restarted_router_is_warm_and_goes_on_following(redis, stage):
    worker = await stored_once(stage, redis, stored(X), stored(X, 124), stored(Y, medium="CPU"))
    router = await stage.router(worker, redis_url=redis.url)
    assert router.credit(X) == [2000]
    assert router.workers[0].cache.match(prompt_of(Y)).cpu == 2000
    longer = X + ids(16, 3)
    await worker.publisher.publish(removed(X, 124), stored(longer, 125))
    await until(lambda: router.credit(longer) == [2016])
    await worker.publisher.publish(removed(longer, 10))
    await until(lambda: count(redis, worker) == 10)


async def test_an_anchored_prefix_and_a_modelled_cache_are_stored_too(redis, stage):
    followed, silent = await stage.worker(events={}), await stage.worker()
    router = await stage.router(followed, silent, redis_url=redis.url, policy="round_robin")
    await router.complete(X)
    await router.complete(Y)
    await followed.publisher.publish(stored(X, 120))
    await until(lambda: router.workers[0].cache.counts["anchored"])
    await router.stop()
    router = await stage.router(followed, silent, redis_url=redis.url)
    assert (router.credit(X), router.credit(Y)) == ([2000, 0], [0, 2000])
    assert not router.workers[0].cache.modelled


async def test_what_happened_while_no_router_ran_is_replayed(redis, stage):
    worker = await stored_once(stage, redis, stored(X), replay=True)
    await worker.publisher.publish(removed(X, 10), stored(Y))
    router = await stage.router(worker, redis_url=redis.url)
    assert (router.credit(X), router.credit(Y)) == ([160], [2000])


@pytest.mark.parametrize("sign", ["start time", "model", "empty replay"])
async def test_a_worker_that_restarted_meanwhile_keeps_no_credit(redis, stage, sign):
    worker = await stored_once(stage, redis, stored(X), replay=sign == "empty replay")
    worker.publisher.restart()
    worker.started += sign == "start time"
    worker.models[0]["id"] = "other" if sign == "model" else "m"
    router = await stage.router(worker, redis_url=redis.url)
    assert router.workers[0].cache.sizes()["gpu"] == 0
    await until(lambda: count(redis, worker) == 0)


async def test_a_clear_reaches_redis(redis, stage):
    worker = await stored_once(stage, redis, stored(X), CLEARED, stored(Y[:32]))
    assert count(redis, worker) == 2


@pytest.mark.parametrize(
    ("replay", "restarted", "credit"), [(True, False, 2000), (True, True, 0), (False, False, 0)]
)
async def test_with_no_start_time_only_a_replay_can_vouch_for_stored_blocks(
    redis, stage, replay, restarted, credit
):
    worker = await stage.worker(events={"replay": replay})
    worker.started = None
    router = await stage.router(worker, redis_url=redis.url)
    await worker.publisher.publish(stored(X), seq=70)
    await until(lambda: count(redis, worker) == 125)
    await router.stop()
    if restarted:
        worker.publisher.restart()
        await worker.publisher.publish(stored(Y), seq=900)
    assert (await stage.router(worker, redis_url=redis.url)).credit(X) == [credit]


async def test_format_1(redis, stage):
    """What users have stored must open in every later release, so these values may never change."""
    worker = await stage.worker(events={})
    state = {"model": "m", "block_size": 16, "started": 1000.0, "seq": 70, "exact": True}
    first, second = 0x405E7E13EB253435, 0x736EE82B7A2D2A97
    gpu = {"labels": [11, 12], "values": [second, 5], "copies": {11: 1}, "ancestors": {11: [first]}}
    entries = (
        {"snapshot": "a"},
        {"changes": {"gpu": [gpu]}},
        {"changes": {"gpu": [{"removed": [12]}]}, "state": state},
    )
    redis.client.rpush(key(worker, "log"), *map(msgspec.msgpack.encode, entries))
    router = await stage.router(worker, redis_url=redis.url)
    assert (router.credit(list(range(33))), len(router.workers[0].cache.tiers[0].labels)) == ([32], 1)


async def test_keys_expire_and_hold_no_tokens(redis, stage):
    worker = await stored_once(stage, redis, stored(X, extra_keys=[["secret"]]))
    log = key(worker, "log")
    assert [name.decode() for name in redis.client.scan_iter()] == [log]
    assert store.EXPIRY_SECONDS / 2 < redis.client.ttl(log) <= store.EXPIRY_SECONDS
    keys = prompt_of(X, salt="secret").keys("m", 16)
    assert stored_blocks(redis.client, worker) == {
        label % 2**60: key for label, key in zip(labels(X), keys, strict=True)
    }
    entries = b"".join(redis.client.lrange(log, 0, -1))
    assert b"secret" not in entries and msgspec.msgpack.encode(X[1]) not in entries


async def test_the_log_is_compacted_and_read_in_pages(redis, stage, monkeypatch):
    monkeypatch.setattr(tiers, "PART_BLOCKS", 10)
    for name, value in {"MIN_COMPACTED": 200, "PAGE": 4, "FLUSH_SECONDS": 0.01}.items():
        monkeypatch.setattr(store, name, value)
    worker = await stage.worker(events={})
    router = await stage.router(worker, redis_url=redis.url)
    for event, blocks in [(stored(X), 125), (removed(X), 0)] * 20 + [(stored(Y), 125)]:
        await worker.publisher.publish(event)
        await until(lambda: count(redis, worker) == blocks)  # noqa: B023
    await router.stop()
    assert redis.client.llen(key(worker, "log")) < 20
    assert (await stage.router(worker, redis_url=redis.url)).credit(Y) == [2000]


async def test_deployments_on_one_server_share_nothing(redis, stage):
    worker = await stored_once(stage, redis, stored(X))
    own, other = [
        await stage.router(worker, redis_url=redis.url, redis_namespace=name) for name in ("kvrouter", "b")
    ]
    await other.reaches(1, "kvrouter_index_writer")
    await own.reaches(1, "kvrouter_index_writer")
    assert (own.credit(X), other.credit(X), await own.metric("kvrouter_other_replicas")) == ([2000], [0], 0)


@pytest.mark.parametrize("damage", ["another type", "junk", "uneven"])
async def test_a_damaged_store_is_replaced(redis, stage, damage):
    worker = await stored_once(stage, redis, stored(X))
    uneven = msgspec.msgpack.encode({"changes": {"gpu": [{"labels": [1]}]}})
    write = redis.client.set if damage == "another type" else redis.client.rpush
    write(key(worker, "log"), uneven if damage == "uneven" else b"junk")
    router = await stage.router(worker, redis_url=redis.url)
    await worker.publisher.publish(stored(Y))
    await router.reaches(1, "kvrouter_index_writer")
    await until(lambda: router.credit(Y) == [2000] and count(redis, worker) == 125)
    assert router.credit(X) == [0]


async def test_a_redis_that_answers_late_is_read_not_overwritten(redis, stage):
    worker = await stored_once(stage, redis, stored(X))
    redis.process.send_signal(signal.SIGSTOP)
    router = await stage.router(worker, redis_url=redis.url)
    assert router.credit(X) == [0]
    redis.process.send_signal(signal.SIGCONT)
    await until(lambda: router.credit(X) == [2000])


async def test_redis_is_watched_while_no_worker_is_up(redis, stage):
    worker = await stage.worker(events={})
    router = await stage.router(worker, redis_url=redis.url)
    await worker.stop()
    await until(lambda: not redis.client.exists(key(worker, "writer")) and not router.workers[0].healthy)
    redis.stop()
    await router.reaches(0, "kvrouter_redis_up")
    redis.start()
    await router.reaches(1, "kvrouter_redis_up")
