"""Follows one worker's KV events into its cache mirror, through gaps, duplicates and restarts."""

import asyncio
import logging
from contextlib import aclosing

import zmq

from kvrouter.index.cache import WorkerCache
from kvrouter.turns import Turns
from kvrouter.vllm.event_pieces import batch_pieces
from kvrouter.vllm.event_sockets import Endpoint, LargeBatch, LiveSocket, Replays
from kvrouter.vllm.event_sources import EventSource
from kvrouter.vllm.kv_events import Batch

log = logging.getLogger("kvrouter.index")

MAX_BATCH_BYTES = 64 << 20
# A name is looked up again this often while no batch comes, or sooner while it has no address.
LOOKUP_SECONDS = 10.0
LOOKUP_RETRY_SECONDS = 1.0
OVERSIZED = f"a batch of events over {MAX_BATCH_BYTES >> 20} MiB was refused, and its blocks are learned anew"


class Subscriber:
    """Connects at once, so that batches queue up while the stored index is still loading."""

    def __init__(self, name: str, source: EventSource, cache: WorkerCache, turns: Turns) -> None:
        """Raises ZMQError."""
        self.problem: str | None = None
        self._name = name
        self._cache = cache
        self._turns = turns
        self._replays = Replays(source.replay_endpoint) if source.replay_endpoint else None
        self._lookups: asyncio.Task[None] | None = None
        self._live = LiveSocket()
        endpoint = Endpoint(source.endpoint)
        if endpoint.has_name:
            self._lookups = asyncio.create_task(self._follow_name(endpoint))
            return
        try:
            self._live.connect(endpoint.text)
        except zmq.ZMQError:
            self.close()
            raise

    def close(self) -> None:
        if self._lookups:
            self._lookups.cancel()
        self._live.close()

    async def catch_up(self) -> None:
        """Replay what was published while nobody listened."""
        if self._cache.state.seq >= 0 and not await self._is_same_process():
            self._restart()
        await self._replay()

    async def follow(self) -> None:
        while True:
            batch = await self._live.receive()
            if batch is None:
                self._cache.counts["unreadable"] += 1
                continue
            counts_anew = batch.seq == 0 and self._cache.state.seq > 0
            if counts_anew or self._shows_restart(batch):
                self._restart()
            if batch.seq > self._next_seq():
                await self._replay()
            await self._apply(batch)

    async def _follow_name(self, endpoint: Endpoint) -> None:
        """A worker that has moved falls silent. While its name does not resolve, the last address stays."""
        while True:
            try:
                addresses = await endpoint.resolve()
                if self._live.address not in addresses:
                    self._live.connect(addresses[0])
                self.problem = None
            except (OSError, zmq.ZMQError) as error:
                if not self.problem:
                    log.warning("%s: cannot find its event source: %s", self._name, error)
                self.problem = f"cannot find its event source: {error}"
            if self._live.address:
                await self._wait_for_silence()
            else:
                await asyncio.sleep(LOOKUP_RETRY_SECONDS)

    async def _wait_for_silence(self) -> None:
        seq = None
        while seq != self._cache.state.seq:
            seq = self._cache.state.seq
            await asyncio.sleep(LOOKUP_SECONDS)

    def _next_seq(self) -> int:
        return self._cache.state.seq + 1

    async def _is_same_process(self) -> bool:
        """As that which published the mirror's last batch. It still has that batch, or later ones."""
        state = self._cache.state
        if not self._replays:
            return state.started is not None
        try:
            first = await self._replays.first_from(state.seq)
        except TimeoutError:
            return state.started is not None
        if first is None or self._shows_restart(first):
            return False
        # With no start time, only that very batch shows that the process is the same.
        return state.started is not None or first.seq == state.seq

    def _shows_restart(self, batch: Batch | LargeBatch) -> bool:
        """A duplicate repeats an old number with its old time; a new process counts again, later."""
        state = self._cache.state
        return batch.seq <= state.seq and batch.timestamp > state.last_timestamp

    def _restart(self) -> None:
        log.info("%s restarted: its blocks are dropped from the index", self._name)
        self._cache.restart()

    async def _replay(self) -> None:
        if self._replays:
            async with aclosing(self._replays.missed(self._next_seq)) as batches:
                async for batch in batches:
                    await self._apply(batch)

    async def _apply(self, batch: Batch | LargeBatch) -> None:
        cache = self._cache
        state = cache.state
        if batch.seq <= state.seq:
            cache.counts["duplicate"] += 1
            return
        if state.seq >= 0 and batch.seq > state.seq + 1:
            if not cache.counts["gap"]:
                log.warning("%s: KV events were lost and could not be replayed", self._name)
            cache.counts["gap"] += 1
        if isinstance(batch, LargeBatch):
            await self._apply_in_pieces(batch.payload)
        else:
            for event in batch.events:
                cache.apply(event)
        state.seq = batch.seq
        state.last_timestamp = max(batch.timestamp, state.last_timestamp)
        if state.first_timestamp is None:
            state.first_timestamp = batch.timestamp

    async def _apply_in_pieces(self, payload: memoryview) -> None:
        """Whatever is not applied may have removed blocks, so none is then credited."""
        cache = self._cache
        if len(payload) > MAX_BATCH_BYTES:
            if not cache.counts["oversized"]:
                log.warning("%s: %s", self._name, OVERSIZED)
            cache.counts["oversized"] += 1
            cache.clear()
            return
        state = cache.state
        begun = False
        try:
            await self._turns.wait()
            for number, events in enumerate(batch_pieces(payload)):
                if number:
                    await self._turns.wait()
                if cache.state is not state:
                    return  # the worker has restarted meanwhile
                for event in events:
                    cache.apply(event)
                    begun = True
        except asyncio.CancelledError:
            if begun:
                cache.clear()
            raise
