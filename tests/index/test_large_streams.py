"""Event streams at scale: large batches, many sockets, and names that are slow or move."""

import asyncio
import socket
import threading

import pytest

from kvrouter.index import subscriber
from kvrouter.index.cache import WorkerCache
from kvrouter.index.feed import Feed
from kvrouter.serve import allow_many_connections
from kvrouter.vllm.event_sources import EventSource
from tests.support.scripted import Publisher, removed, stored
from tests.support.stage import ids, until

X, Y = ids(2001, 1), ids(2001, 2)
BLOCKS = 20_000
LARGE = stored(ids(16)) | {"block_hashes": list(range(BLOCKS)), "token_ids": ids(16 * BLOCKS)}


def follow(stage, endpoint):
    cache = WorkerCache()
    feed = Feed("worker", cache, None)
    feed.start(EventSource(endpoint))
    stage.stack.push_async_callback(feed.close)
    return feed, cache


def publisher_on(stage):
    publisher = Publisher()
    stage.stack.callback(publisher.close)
    return publisher


def blocks(cache):
    return cache.sizes()["gpu"]


async def test_other_tasks_run_between_the_pieces_of_a_large_batch(stage):
    publisher = publisher_on(stage)
    _, cache = follow(stage, publisher.endpoint)
    await publisher.subscribed()
    await publisher.publish(LARGE)
    seen = set()
    async with asyncio.timeout(20):
        while cache.state.seq < 0:
            seen.add(blocks(cache))
            await asyncio.sleep(0)
    assert blocks(cache) == BLOCKS and len(seen) >= 10


async def test_half_a_batch_is_never_left_in_the_mirror(stage):
    publisher = publisher_on(stage)
    feed, cache = follow(stage, publisher.endpoint)
    await publisher.subscribed()
    await publisher.publish(LARGE)
    async with asyncio.timeout(20):
        while not blocks(cache):
            await asyncio.sleep(0)
    await feed.close()
    assert blocks(cache) == 0


async def test_an_oversized_batch_is_refused_and_leaves_no_stale_credit(stage, monkeypatch, caplog):
    monkeypatch.setattr(subscriber, "MAX_BATCH_BYTES", 100_000)
    worker = await stage.worker(events={"replay": True})
    router = await stage.router(worker)
    for events in ([stored(X)], [removed(X), LARGE], [stored(Y)]):
        await worker.publisher.publish(*events)
    await until(lambda: router.credit(Y) == [2000])
    assert router.credit(X) == [0]
    assert "was refused" in (await router.status())["workers"][0]["index"]
    assert caplog.text.count("was refused") == 1
    assert await router.metric("kvrouter_kv_events_total", outcome="oversized") == 1


async def test_over_1023_ranks_get_their_events(stage):
    allow_many_connections()
    publisher = publisher_on(stage)
    caches = [follow(stage, publisher.endpoint)[1] for _ in range(1040)]
    for _ in caches:
        await publisher.subscribed()
    await publisher.publish(stored(ids(16)))
    await until(lambda: all(map(blocks, caches)))


@pytest.fixture
def names(monkeypatch):
    """A resolver of made-up names. `slow.test` hangs until the test ends."""
    known, real, ended = {}, socket.getaddrinfo, threading.Event()

    def look_up(host, *args, **options):
        if host == "slow.test":
            ended.wait()
        if host.endswith(".test") and host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(known.get(host, host), *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    yield known
    ended.set()


async def test_slow_names_delay_no_other_worker(stage, names):
    names["quick.test"] = "127.0.0.1"
    worker = await stage.worker(events={})
    worker.url = worker.url.replace("127.0.0.1", "quick.test")
    for _ in range(40):
        follow(stage, worker.publisher.endpoint.replace("127.0.0.1", "slow.test"))
    slow = [f"http://slow.test:{worker.port}/{number}" for number in range(40)]
    router = await stage.router(worker_urls=[*slow, worker.url], wait=False)
    await worker.publisher.subscribed()
    await worker.publisher.publish(stored(X))
    await until(lambda: router.credit(X)[-1] == 2000 and router.workers[-1].healthy)


async def test_a_name_is_looked_up_until_it_exists_and_again_when_it_moves(stage, names, monkeypatch):
    monkeypatch.setattr(subscriber, "LOOKUP_SECONDS", 0.05)
    monkeypatch.setattr(subscriber, "LOOKUP_RETRY_SECONDS", 0.05)
    first = publisher_on(stage)
    feed, cache = follow(stage, first.endpoint.replace("127.0.0.1", "worker.test"))
    await until(lambda: "cannot resolve worker.test" in feed.status)
    names["worker.test"] = "127.0.0.1"
    await first.subscribed()
    await first.publish(stored(X))
    await until(lambda: feed.status == "events")
    second = publisher_on(stage)
    second.listen_also(first.endpoint.replace("127.0.0.1", "127.0.0.2"))
    names["worker.test"] = "127.0.0.2"
    await second.subscribed()
    await second.publish(stored(Y), seq=1)
    await until(lambda: blocks(cache) == 250)
