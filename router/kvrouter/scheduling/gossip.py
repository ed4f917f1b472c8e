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
from kvrouter.scheduling.peers import HEARTBEAT_SECONDS, PROGRESS_SECONDS, LoadReport, Peers
from kvrouter.scheduling.queue import Scheduler

log = logging.getLogger("kvrouter.scheduling")

# The pause after a report, for each of its flights. It keeps reading them to a few percent of a core.
SECONDS_PER_FLIGHT = 50e-6

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(LoadReport).decode


class Gossip:
    def __init__(self, link: RedisLink, registry: Registry, scheduler: Scheduler) -> None:
        self.peers = Peers(link.replica, registry, scheduler, time.monotonic)
        self.link = link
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
            self.peers.changed.add(worker)
            self._due.set()

    async def _listen(self, redis: Redis) -> None:
        async with redis.pubsub() as channel:
            await channel.subscribe(self.link.channel)
            # This replica hears its own heartbeat, so silence means that the connection is dead.
            while message := await channel.get_message(timeout=TIMEOUT_SECONDS):
                if message["type"] == "message":
                    with suppress(msgspec.DecodeError):
                        self.peers.take(_decode(message["data"]))
                    if self.peers.changed:
                        self._due.set()
                await asyncio.sleep(0)
        raise TimeoutError

    async def _speak(self, redis: Redis) -> None:
        while True:
            self._due.clear()
            if report := self.peers.report():
                await redis.publish(self.link.channel, _encode(report))
                flights = sum(len(load.flights) + len(load.claims) for load in report.workers.values())
                await asyncio.sleep(min(flights * SECONDS_PER_FLIGHT, HEARTBEAT_SECONDS))
            with suppress(TimeoutError):
                async with asyncio.timeout(PROGRESS_SECONDS if self.peers else HEARTBEAT_SECONDS):
                    await self._due.wait()
