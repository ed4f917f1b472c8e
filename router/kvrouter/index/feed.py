"""Keeps one worker's cache mirror fed: first from Redis, then from events, and back into Redis."""

import asyncio
import logging
from collections.abc import Coroutine

import zmq

from kvrouter.index.cache import WorkerCache
from kvrouter.index.redis_link import RETRY_SECONDS, RedisLink
from kvrouter.index.store import StoredCache
from kvrouter.index.subscriber import OVERSIZED, Subscriber
from kvrouter.tasks import cancel_all
from kvrouter.turns import Turns
from kvrouter.vllm import advice
from kvrouter.vllm.event_sources import EventSource

log = logging.getLogger("kvrouter.index")


class Feed:
    def __init__(
        self, worker_url: str, cache: WorkerCache, redis: RedisLink | None, turns: Turns | None = None
    ) -> None:
        """Feeds that share `turns` apply one piece of a large batch at a time between them."""
        self.warm = asyncio.Event()  # all that could be loaded or replayed has been
        self.in_touch = False  # the worker answers this replica
        self._name = worker_url
        self._cache = cache
        self._stored = StoredCache(redis, worker_url, cache) if redis else None
        self._restored = asyncio.Event()
        self._turns = turns or Turns()
        self._subscriber: Subscriber | None = None
        self._storing = False
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._no_events = "the worker has not answered yet"

    @property
    def status(self) -> str:
        notes = []
        if self._cache.state.exact:
            notes.append("events")
        elif self._cache.state.other_groups:
            notes.append("modelled: its events name no blocks of full attention")
        else:
            notes.append(f"modelled: {self._no_events}")
        if self._subscriber and self._subscriber.problem:
            notes.append(self._subscriber.problem)
        if self._cache.counts["oversized"]:
            notes.append(OVERSIZED)
        return "; ".join(notes)

    @property
    def writing(self) -> bool:
        """This replica is the one that stores the worker's blocks."""
        return self._stored is not None and self._stored.writing

    def start(self, source: EventSource | None) -> None:
        """Call whenever the worker comes up: it may be a new process, on other ports."""
        self.in_touch = True
        if "store" not in self._tasks:
            self._spawn("store", self._restore_and_store())
        if "events" in self._tasks:
            self._tasks["events"].cancel()
        self._spawn("events", self._follow(source))

    def _spawn(self, name: str, work: Coroutine[None, None, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                log.error("%s: the index's %s task failed", self._name, name, exc_info=error)

        self._tasks[name] = asyncio.create_task(work)
        self._tasks[name].add_done_callback(ended)

    async def close(self) -> None:
        await cancel_all(self._tasks.values())
        has_news = self._storing or (self._restored.is_set() and not self._knows_nothing())
        if self._stored and has_news and self.in_touch:
            await self._stored.close()

    async def _restore_and_store(self) -> None:
        if self._stored is None:
            self._restored.set()
            return
        reached = await self._stored.restore()
        self._restored.set()
        # A late Redis must not have its copy replaced by a mirror that knows nothing.
        while not reached and self._knows_nothing():
            await asyncio.sleep(RETRY_SECONDS)
            reached = await self._stored.restore()
        self._storing = True
        await self._stored.keep(lambda: self.in_touch)

    def _knows_nothing(self) -> bool:
        return self._cache.state.seq < 0 and not self._cache.state.allocated

    async def _follow(self, source: EventSource | None) -> None:
        self._subscriber = None
        if source is None:
            reason = advice.NO_EVENT_SOURCE
        else:
            try:
                await self._subscribe(source)
            except zmq.ZMQError as error:
                reason = f"cannot connect to its event source: {error}"
        if reason != self._no_events:
            log.warning("%s: modelling its cache from dispatches: %s", self._name, reason)
        self._no_events = reason
        await self._restored.wait()
        if self._cache.state.exact:
            self._cache.restart()  # only a new process can have stopped publishing
        self.warm.set()

    async def _subscribe(self, source: EventSource) -> None:
        subscriber = Subscriber(self._name, source, self._cache, self._turns)
        self._subscriber = subscriber
        self._no_events = f"no block has been reported yet on {source.endpoint}"
        try:
            await self._restored.wait()
            await subscriber.catch_up()
            self.warm.set()
            await subscriber.follow()
        finally:
            subscriber.close()
