"""The index in a real redis-server."""

import json
import signal
from array import array

import pytest

from kvrouter.index.store import EXPIRY_SECONDS
from tests.support.scripted import CLEARED, labels, removed, stored
from tests.support.stage import ids, prompt_of, until

X, Y = ids(2001, 1), ids(2001, 2)


def key(worker, name):
    return f"kvrouter:v1:{{{worker.url}}}:{name}"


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
    await until(lambda: redis.client.hlen(key(worker, "gpu")) == 10)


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
    await until(lambda: not redis.client.exists(key(worker, "gpu")))


async def test_a_clear_reaches_redis(redis, stage):
    worker = await stored_once(stage, redis, stored(X), CLEARED, stored(Y[:32]))
    assert redis.client.hlen(key(worker, "gpu")) == 2


async def test_format_1(redis, stage):
    """What users have stored must open in every later release, so these values may never change."""
    worker = await stage.worker(events={})
    state = {"model": "m", "block_size": 16, "started": 1000.0, "seq": 70, "exact": True}
    redis.client.set(key(worker, "state"), json.dumps(state))
    redis.client.hset(
        key(worker, "gpu"), "11", bytes.fromhex("0000000000000000 353425eb137e5e40 972a2d7a2be86e73")
    )
    router = await stage.router(worker, redis_url=redis.url)
    assert router.credit(list(range(33))) == [32]


async def test_keys_expire_and_hold_no_tokens(redis, stage):
    worker = await stored_once(stage, redis, stored(X, extra_keys=[["secret"]]))
    names = sorted(name.decode() for name in redis.client.scan_iter())
    assert names == [key(worker, "gpu"), key(worker, "state")]
    assert all(0 < redis.client.ttl(name) <= EXPIRY_SECONDS for name in names)
    keys = prompt_of(X, salt="secret").keys("m", 16)
    expected = {
        b"%d" % label: array("Q", [0, ours]).tobytes() for label, ours in zip(labels(X), keys, strict=True)
    }
    assert redis.client.hgetall(names[0]) == expected
    assert b"secret" not in redis.client.get(names[1])


@pytest.mark.parametrize("fault", ["killed", "frozen", "flushed"])
async def test_requests_go_on_without_redis_and_the_store_is_rebuilt(redis, stage, fault):
    worker = await stage.worker(events={})
    router = await stage.router(worker, redis_url=redis.url)
    await worker.publisher.publish(stored(X))
    await until(lambda: redis.client.hlen(key(worker, "gpu")) == 125)
    if fault == "flushed":
        redis.client.flushall()
    else:
        redis.stop() if fault == "killed" else redis.process.send_signal(signal.SIGSTOP)
    await worker.publisher.publish(stored(Y))
    await until(lambda: router.credit(Y) == [2000])
    assert (await router.complete(X)).status_code == 200
    if fault != "flushed":

        async def noticed():
            return await router.metric("kvrouter_redis_up") == 0

        await until(noticed)
        redis.start() if fault == "killed" else redis.process.send_signal(signal.SIGCONT)
    await until(
        lambda: redis.client.hlen(key(worker, "gpu")) == 250 and redis.client.get(key(worker, "state"))
    )


@pytest.mark.parametrize("name", ["state", "gpu"])
async def test_a_damaged_store_is_replaced(redis, stage, name):
    worker = await stored_once(stage, redis, stored(X))
    redis.client.set(key(worker, name), "junk") if name == "state" else redis.client.hset(
        key(worker, name), "1", ""
    )
    router = await stage.router(worker, redis_url=redis.url)
    await worker.publisher.publish(stored(Y))
    await until(lambda: router.credit(Y) == [2000] and redis.client.hlen(key(worker, "gpu")) == 125)
    assert router.credit(X) == [0]


async def test_a_redis_that_answers_late_is_read_not_overwritten(redis, stage):
    worker = await stored_once(stage, redis, stored(X))
    redis.process.send_signal(signal.SIGSTOP)
    router = await stage.router(worker, redis_url=redis.url)
    assert router.credit(X) == [0]
    redis.process.send_signal(signal.SIGCONT)
    await until(lambda: router.credit(X) == [2000])
