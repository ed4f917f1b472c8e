"""The mirror, fed over ZMQ, against the engine model's true cache: under loss, replay and restarts."""

import random

import pytest

from kvrouter.blocks import pack
from kvrouter.index.cache import WorkerCache
from kvrouter.index.feed import Feed
from kvrouter.index.redis_link import RedisLink
from kvrouter.index.redis_url import read_redis_url
from kvrouter.vllm.event_sources import EventSource
from kvrouter_loadtest.engine import BlocksStored, Engine, EngineConfig, Sequence, VirtualClock
from tests.support.scripted import Publisher
from tests.support.stage import ids, prompt_of, until

CONFIG = EngineConfig(block_size=16, cache_tokens=40 * 16, max_num_batched_tokens=64)


def on_the_wire(event):
    if not isinstance(event, BlocksStored):
        return {"type": "BlockRemoved", "block_hashes": event.hashes}
    fields = {"parent_block_hash": event.parent, "token_ids": memoryview(event.tokens).cast("I").tolist()}
    return {"type": "BlockStored", "block_hashes": event.hashes, "block_size": 16, **fields}


class World:
    def __init__(self, seed, redis_url):
        self.rng, self.publisher = random.Random(seed), Publisher(replay=True)
        self.link = RedisLink(read_redis_url(redis_url), "test")
        self.prompts, self.hashes, self.started = [[]], {}, 0.0
        self.start_worker()

    def start_worker(self):
        self.batches, self.clock = [], VirtualClock()
        self.engine = Engine(CONFIG, self.clock, on_events=self.batches.append)
        self.publisher.restart()
        self.started += 1

    async def start_router(self):
        self.cache = WorkerCache()
        self.cache.describe("m", 16, CONFIG.cache_tokens, self.started)
        self.feed = Feed("worker", self.cache, self.link)
        replay = self.publisher.config["replay_endpoint"].replace("*", "127.0.0.1")
        self.feed.start(EventSource(self.publisher.endpoint, replay))
        await self.publisher.subscribed()
        await self.feed.warm.wait()

    async def serve(self):
        """A few requests at once, which go on from earlier ones. Their events are lost and repeated."""
        rng, publisher = self.rng, self.publisher
        for _ in range(rng.randint(1, 4)):
            start = rng.choice(self.prompts[-12:])[: rng.randrange(200)]
            self.prompts.append(tokens := start + ids(rng.randint(2, 90), len(self.prompts)))
            sequence = Sequence(pack(tokens), rng.randint(len(tokens) // 2, len(tokens) - 1))
            self.engine.submit(sequence)
            self.hashes[tuple(tokens)] = sequence.hashes
        self.clock.run()
        for batch in self.batches:
            await publisher.publish(*map(on_the_wire, batch), lose=rng.random() < 0.3)
            if rng.random() < 0.1:
                await publisher.send(*rng.choice(publisher.buffer[1:] or publisher.buffer))
        self.batches.clear()

    async def check(self):
        await self.publisher.publish()  # a loss shows only when something follows it
        last = self.publisher.seq - 1
        await until(
            lambda: self.cache.state.seq == last and self.cache.state.last_timestamp >= self.publisher.sent_at
        )
        true = self.engine._scheduler.cache
        assert set(self.cache.tiers[0].labels) == {label % 2**60 for label in true._idle}
        for tokens in self.prompts[1:][-15:]:
            hit = true.match(self.hashes[tuple(tokens)], (len(tokens) - 1) // 16)
            assert self.cache.match(prompt_of(tokens)).gpu == 16 * hit


@pytest.mark.parametrize("seed", range(8))
async def test_the_mirror_equals_the_true_cache(stage, redis, seed):
    world = World(seed, redis.url)
    stage.stack.callback(world.publisher.close)
    stage.stack.push_async_callback(world.link.close)
    stage.stack.push_async_callback(lambda: world.feed.close())
    await world.start_router()
    for _ in range(40):
        router_restarts, worker_restarts = world.rng.random() < 0.25, world.rng.random() < 0.15
        if router_restarts:
            await world.feed.close()
        if worker_restarts:
            world.start_worker()
        await world.serve()
        if router_restarts:
            await world.start_router()
        await world.check()
