"""Data-parallel workers: one target for each rank."""

import pytest

from tests.support.scripted import DONE, Publisher, ScriptedWorker, answer, event, stored
from tests.support.stage import CHAT, chat, ids, until


class RankedWorker(ScriptedWorker):
    def __init__(self, script, ranks):
        super().__init__(script)
        self.publishers, self.running = {rank: Publisher() for rank in ranks}, dict.fromkeys(ranks, 0)

    async def _handle(self, exchange):
        if exchange.target == "/kv_event_sources":
            return exchange.reply({rank: each.config for rank, each in self.publishers.items()})
        return await super()._handle(exchange)

    def _metrics(self):
        blocks = 1000 * len(self.running)
        return "".join(
            f'vllm:num_requests_running{{engine="{rank}",model_name="m"}} {count}\n'
            f'vllm:cache_config_info{{block_size="16",engine="{rank}",num_gpu_blocks="{blocks}"}} 1.0\n'
            for rank, count in self.running.items()
        )


async def ranked(stage, ranks, script=answer):
    worker = await RankedWorker(script, ranks).start()
    stage.stack.push_async_callback(worker.stop)
    for publisher in worker.publishers.values():
        stage.stack.callback(publisher.close)
    return worker


def ranks_asked(worker):
    return [int(seen.headers["x-data-parallel-rank"]) for seen in worker.requests]


async def test_each_rank_has_its_own_cache_load_and_events(stage, redis):
    worker = await ranked(stage, [0, 1, 2])
    router = await stage.router(worker, redis_url=redis.url)
    assert [(each.name, each.kv_tokens) for each in router.workers] == [
        (f"{worker.url}@{n}", 16_000) for n in range(3)
    ]
    for rank, publisher in worker.publishers.items():
        await publisher.subscribed()
        await publisher.publish(stored(ids(4000, rank + 1)))
    await until(lambda: all(router.credit(ids(4001, rank + 1))[rank] for rank in range(3)))
    assert router.credit(ids(4001, 2)) == [0, 4000, 0]
    for rank in (2, 0, 1):
        await router.complete(ids(4001, rank + 1))
    assert ranks_asked(worker) == [2, 0, 1]
    worker.running[1] = 7
    await until(lambda: [each.in_flight for each in router.workers] == [0, 7, 0])
    await until(lambda: len(redis.client.keys("*@?}:log")) == 3)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_refused_rank_is_tried_by_its_other_number_which_is_remembered(stage, stream):
    async def counts_from_0(exchange):
        error = {"error": {"message": "data_parallel_rank 4 is out of range [0, 2).", "code": 400}}
        if int(exchange.headers["x-data-parallel-rank"]) < 2:
            return await answer(exchange)
        return exchange.stream(event(error), DONE) if stream else exchange.reply(error, 400)

    worker = await ranked(stage, [4, 5], counts_from_0)
    router = await stage.router(worker, policy="round_robin")
    for _ in range(4):
        reply = await router.post(CHAT, json=chat(stream=stream))
        assert (reply.status_code, "error" in reply.text) == (200, False)
    assert ranks_asked(worker) == [4, 1, 0, 1, 0]


async def test_another_400_of_a_rank_reaches_the_client(stage):
    async def refuses(exchange):
        exchange.reply({"error": "too long"}, 400)

    worker = await ranked(stage, [4, 5], refuses)
    reply = await (await stage.router(worker)).post(CHAT, json=chat())
    assert (reply.status_code, reply.json(), len(worker.requests)) == (400, {"error": "too long"}, 1)


async def test_the_targets_follow_a_change_in_the_number_of_ranks(stage):
    worker = await ranked(stage, [0, 1])
    router = await stage.router(worker)
    del worker.running[1]
    await until(lambda: [(each.name, each.healthy) for each in router.workers] == [(worker.url, True)])
    await router.post(CHAT, json=chat())
    assert "x-data-parallel-rank" not in worker.requests[0].headers


async def test_a_rank_that_stays_sick_keeps_no_other_out(stage):
    async def script(exchange):
        exchange.reply({}, 500 if exchange.headers["x-data-parallel-rank"] == "0" else 200)

    worker = await ranked(stage, [0, 1], script)
    router = await stage.router(worker)
    router.inner.registry.eject(router.workers[0], "a test")
    worker.health = 503
    await until(lambda: not router.workers[1].healthy)
    worker.health = 200
    await until(lambda: [each.healthy for each in router.workers] == [False, True])
