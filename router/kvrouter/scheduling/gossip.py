"""Carries load reports between replicas, over a Redis channel. Requests never wait for it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress

import msgspec
from redis.asyncio import Redis

from kvrouter.fleet.registry import Registry
from kvrouter.fleet.worker import Worker
from kvrouter.index.redis_link import FAILURES, RETRY_SECONDS, TIMEOUT_SECONDS, RedisLink
from kvrouter.scheduling.peers import LoadReport, Peers
from kvrouter.scheduling.queue import Scheduler

log = logging.getLogger("kvrouter.scheduling")

# A leg's start, first token and end are reported at once; the growth of answers, this often.
PROGRESS_SECONDS = 0.05
HEARTBEAT_SECONDS = 0.5
# The pause after a report, for each of its flights. It keeps reading them to a few percent of a core.
SECONDS_PER_FLIGHT = 50e-6

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(LoadReport).decode


class Gossip:
    def __init__(self, link: RedisLink, registry: Registry, scheduler: Scheduler) -> None:
        self.peers = Peers(link.replica, registry, time.monotonic)
        self.link, self._registry = link, registry
        self._channel = link.channel
        self._changed: set[Worker] = set()
        self._due = asyncio.Event()
        scheduler.on_load_change = self._note_change

    def loops(self) -> list[Coroutine[None, None, None]]:
        return [self._keep_up(self._listen), self._keep_up(self._speak)]

    async def _keep_up(self, work: Callable[[Redis], Awaitable[None]]) -> None:
        while True:
            try:
                async with await self.link.any_node() as redis:
                    await work(redis)
            except FAILURES as failure:
                log.debug("Load is not shared: %r", failure)
            except Exception:
                log.exception("Sharing load failed")
            self.peers.forget_silent()
            await asyncio.sleep(RETRY_SECONDS)

    def _note_change(self, worker: Worker) -> None:
        if self.peers:
            self._changed.add(worker)
            self._due.set()

    async def _listen(self, redis: Redis) -> None:
        async with redis.pubsub() as channel:
            await channel.subscribe(self._channel)
            # This replica hears its own heartbeat, so silence means that the connection is dead.
            while message := await channel.get_message(timeout=TIMEOUT_SECONDS):
                if message["type"] == "message":
                    peers = len(self.peers)
                    with suppress(msgspec.DecodeError):
                        self.peers.take(_decode(message["data"]))
                    if len(self.peers) > peers:
                        self._changed.update(self._registry.workers)
                        self._due.set()
                await asyncio.sleep(0)
        raise TimeoutError

    async def _speak(self, redis: Redis) -> None:
        progress_at = heartbeat_at = 0.0
        while True:
            now, workers, self._changed = time.monotonic(), self._changed, set()
            self._due.clear()
            beat = now >= heartbeat_at
            if beat:
                heartbeat_at = now + HEARTBEAT_SECONDS
                self.peers.forget_silent()
            if self.peers and (beat or now >= progress_at):
                progress_at = now + PROGRESS_SECONDS
                workers.update(each for each in self._registry.workers if beat or each.own_requests)
            if workers or beat:
                report = self.peers.report(workers)
                await redis.publish(self._channel, _encode(report))
                flights = sum(len(load.flights) for load in report.workers.values())
                await asyncio.sleep(min(flights * SECONDS_PER_FLIGHT, HEARTBEAT_SECONDS))
            with suppress(TimeoutError):
                async with asyncio.timeout(PROGRESS_SECONDS if self.peers else HEARTBEAT_SECONDS):
                    await self._due.wait()
