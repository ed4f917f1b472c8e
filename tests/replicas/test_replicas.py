"""Routers as processes, beside one another over a real Redis."""

import asyncio
import signal

import pytest

from kvrouter import SLO
from tests.support.processes import RouterProcess, started
from tests.support.scripted import removed, stored, token
from tests.support.stage import CHAT, COMPLETIONS, chat, ids, raw_post, until
from tests.support.stored import key, stored_blocks

X, Y = ids(2001, 1), ids(2001, 2)


async def replicas(stage, tmp_path, redis, workers, count=2):
    routers = await started(
        *(RouterProcess(stage.stack, tmp_path, workers, "--redis-url", redis.url) for _ in range(count))
    )
    for router in routers:
        await router.reaches(count - 1, "kvrouter_other_replicas")
        for worker in filter(lambda worker: worker.publisher, workers):
            await worker.publisher.subscribed()
    return routers


@pytest.mark.parametrize("fate", ["killed", "frozen"])
async def test_one_replica_writes_and_another_takes_over_with_no_gap_or_stale_write(
    stage, tmp_path, redis, fate
):
    worker = await stage.worker(events={})
    routers = await replicas(stage, tmp_path, redis, [worker])
    await worker.publisher.publish(stored(X))
    await until(lambda: len(stored_blocks(redis.client, worker)) == 125)
    writing = [await router.metric("kvrouter_index_writer") for router in routers]
    assert sorted(writing) == [0, 1]
    writer, heir = routers if writing[0] else routers[::-1]
    await writer.kill() if fate == "killed" else writer.freeze()
    await worker.publisher.publish(removed(X, 100), stored(Y))

    def taken_over():
        blocks = len(stored_blocks(redis.client, worker))
        assert blocks in (125, 225)
        return blocks == 225

    await until(taken_over)
    await heir.reaches(1, "kvrouter_index_writer")
    if fate == "frozen":
        log = redis.client.lrange(key(worker, "log"), 0, -1)
        writer.thaw()
        await writer.reaches(0, "kvrouter_index_writer")
        assert redis.client.lrange(key(worker, "log"), 0, -1) == log


async def test_a_replica_sees_anothers_requests_until_they_end_or_it_dies(stage, tmp_path, redis):
    async def script(exchange):
        exchange.start_stream()
        exchange.write(token() * 7)

    workers = await stage.workers(2, script)
    (other,) = await replicas(stage, tmp_path, redis, workers, count=1)
    router = await stage.router(*workers, redis_url=redis.url)
    # A prompt's blocks are reported once, and only to a replica that is known to listen.
    for each in (router, other):
        await each.reaches(1, "kvrouter_other_replicas")

    def seen():
        return [(w.name, f.generated_tokens, f.request.slo) for w in router.workers for f in w.flights]

    for ending in ("its client leaves", "it is killed"):
        request = raw_post({"model": "m", "prompt": X, "stream": True}, "x-slo-tpot-ms: 40", path=COMPLETIONS)
        _, writer = await other.connect(request)
        await until(lambda: [flight[1] for flight in seen()] == [7])
        (busy,) = [worker for worker in workers if worker.requests]
        assert seen() == [(busy.url, 7, SLO(tpot=0.04))]
        # These workers publish no events, so the prompt's blocks came with the report.
        assert router.credit(X)[workers.index(busy)] == 2000
        assert await router.metric("kvrouter_worker_in_flight_requests") == 0
        writer.close() if ending == "its client leaves" else await other.kill()
        await until(router.idle)
        busy.requests.clear()


async def test_replicas_do_not_pile_on_one_worker(stage, tmp_path, redis):
    workers = await stage.workers(3, lambda exchange: exchange.stall())
    routers, clients = await replicas(stage, tmp_path, redis, workers, count=3), []

    async def known(count):
        counts = [(await router.status())["workers"] for router in routers]
        return all(
            sum(w["in_flight_requests"] + w["replicas_requests"] for w in each) == count for each in counts
        )

    for number, router in enumerate(routers, 1):
        clients.append(await router.connect(raw_post(chat(f"{number}" * 40_000, stream=True))))
        await until(lambda: known(number))  # noqa: B023
    await until(lambda: sum(len(worker.requests) for worker in workers) == 3)
    assert [len(worker.requests) for worker in workers] == [1, 1, 1]


@pytest.mark.parametrize("fault", ["killed", "frozen", "flushed", "full"])
async def test_requests_go_on_without_redis_and_the_store_is_rebuilt(stage, tmp_path, redis, fault):
    worker = await stage.worker(events={})
    routers = await replicas(stage, tmp_path, redis, [worker])
    await worker.publisher.publish(stored(X))
    await until(lambda: len(stored_blocks(redis.client, worker)) == 125)
    cause, cure = {
        "killed": (redis.stop, redis.start),
        "frozen": [lambda n=n: redis.process.send_signal(n) for n in (signal.SIGSTOP, signal.SIGCONT)],
        "flushed": (redis.client.flushall, lambda: None),
        "full": [lambda size=size: redis.client.config_set("maxmemory", size) for size in (1, 0)],
    }[fault]
    cause()
    await worker.publisher.publish(stored(Y))
    replies = await asyncio.gather(*(router.post(CHAT, json=chat()) for router in routers * 10))
    assert {reply.status_code for reply in replies} == {200}
    for router in routers:
        await router.reaches(250, "kvrouter_index_blocks", tier="gpu")
        await router.reaches(fault == "flushed", "kvrouter_redis_up")
        assert await router.ready()
    cure()
    await until(lambda: len(stored_blocks(redis.client, worker)) == 250)
    for router in routers:
        await router.reaches(1, "kvrouter_other_replicas")
        assert "Traceback" not in router.log


async def test_a_restarted_worker_keeps_no_credit_in_any_replica_or_in_redis(stage, tmp_path, redis):
    worker = await stage.worker(events={})
    routers = await replicas(stage, tmp_path, redis, [worker])
    await worker.publisher.publish(stored(X), seq=70)
    await until(lambda: stored_blocks(redis.client, worker))
    worker.publisher.restart()
    await worker.publisher.publish(stored(Y[:32]))
    for router in routers:
        await router.reaches(2, "kvrouter_index_blocks", tier="gpu")
    await until(lambda: len(stored_blocks(redis.client, worker)) == 2)


async def test_a_writer_that_cannot_reach_its_worker_gives_up_the_lease(stage, tmp_path, redis):
    worker = await stage.worker(events={})
    (router,) = await replicas(stage, tmp_path, redis, [worker], count=1)
    await router.reaches(1, "kvrouter_index_writer")
    await worker.stop()
    await until(lambda: not redis.client.exists(key(worker, "writer")))
    await worker.start()
    await router.reaches(1, "kvrouter_index_writer")


async def test_a_request_held_in_one_replica_goes_before_a_later_one_in_another(stage, tmp_path, redis):
    worker = await stage.worker(lambda exchange: exchange.stall(), blocks=1000)
    (other,) = await replicas(stage, tmp_path, redis, [worker], count=1)
    router, clients = await stage.router(worker, redis_url=redis.url), []

    async def send(replica, name):
        body = chat(name * 60_000, stream=True, user=name)
        clients.append(await replica.connect(raw_post(body, "x-slo-ttft-ms: 600000")))

    await send(router, "a")  # it fills the memory
    await until(lambda: worker.requests)

    async def told():
        return (await other.status())["workers"][0]["replicas_requests"]

    await until(told)
    await send(other, "b")
    await until(lambda: router.workers[0].claims)
    await send(router, "c")
    await router.reaches(1, "kvrouter_waiting_requests")
    clients[0][1].close()
    await until(lambda: len(worker.requests) == 2)
    assert worker.requests[1].json["user"] == "b"
    await until(lambda: not router.workers[0].claims)
