"""Follows one worker's ZMQ event stream into its cache mirror, through gaps, duplicates and restarts."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress

import zmq
import zmq.asyncio
from msgspec import Struct

from kvrouter.index.cache import WorkerCache
from kvrouter.index.endpoint import Endpoint, connect, context
from kvrouter.turns import Turns, fair_timeout
from kvrouter.vllm.event_pieces import batch_pieces, batch_timestamp
from kvrouter.vllm.kv_events import Event, EventSource, decode_batch

log = logging.getLogger("kvrouter.index")

REPLAY_TIMEOUT_SECONDS = 2.0
REPLAY_ROUNDS = 20
# A larger batch is applied in pieces, each in its turn.
SMALL_BATCH_BYTES = 64 << 10
MAX_BATCH_BYTES = 64 << 20
# ZeroMQ bounds a queue only by count, so it is short. A backlog waits in TCP and at the publisher.
MAX_QUEUED_BATCHES = 4
# As many as vLLM keeps for replays. It drops those that are not taken at once.
MAX_REPLAYED_BATCHES = 10_000
# A name is looked up again this often while no batch comes, or sooner while it has no address.
LOOKUP_SECONDS = 10.0
LOOKUP_RETRY_SECONDS = 1.0
OVERSIZED = f"a batch of events over {MAX_BATCH_BYTES >> 20} MiB was refused, and its blocks are learned anew"
_END_OF_REPLAY = 2**64 - 1


class _Batch(Struct):
    seq: int
    timestamp: float
    events: Sequence[Event] = ()
    large: memoryview | None = None  # in place of the events, still encoded


class Subscriber:
    """Connects at once, so that batches queue up while the stored index is still loading."""

    def __init__(self, name: str, source: EventSource, cache: WorkerCache, turns: Turns) -> None:
        self.problem: str | None = None
        self._name, self._cache, self._turns = name, cache, turns
        self._replays = Endpoint(source.replay_endpoint) if source.replay_endpoint else None
        self._loop, self._listening = asyncio.get_running_loop(), False
        self._waiter: asyncio.Future[None] | None = None
        self._lookups: asyncio.Task[None] | None = None
        # A plain socket, which receives at a third of the cost.
        self._live: zmq.Socket[bytes] = context().socket(zmq.SUB)
        self._live.subscribe(b"")
        endpoint = Endpoint(source.endpoint)
        if endpoint.has_name:
            self._lookups = asyncio.create_task(self._follow_name(endpoint))
            return
        try:
            connect(self._live, endpoint.text, MAX_QUEUED_BATCHES)
        except zmq.ZMQError:
            self.close()
            raise

    def close(self) -> None:
        if self._lookups:
            self._lookups.cancel()
        self._stop_listening()
        self._live.close()

    async def _follow_name(self, endpoint: Endpoint) -> None:
        """A worker that has moved falls silent. While its name does not resolve, the last address stays."""
        connected: str | None = None
        while True:
            try:
                addresses = await endpoint.resolve()
                if connected not in addresses:
                    if connected:
                        self._live.disconnect(connected)
                        connected = None
                    connect(self._live, addresses[0], MAX_QUEUED_BATCHES)
                    connected = addresses[0]
                    self._wake()  # using the socket may have swallowed its signal
                self.problem = None
            except (OSError, zmq.ZMQError) as error:
                if not self.problem:
                    log.warning("%s: cannot find its event source: %s", self._name, error)
                self.problem = f"cannot find its event source: {error}"
            await (self._silence() if connected else asyncio.sleep(LOOKUP_RETRY_SECONDS))

    async def _silence(self) -> None:
        seq = None
        while seq != self._cache.state.seq:
            seq = self._cache.state.seq
            await asyncio.sleep(LOOKUP_SECONDS)

    async def catch_up(self) -> None:
        """Replay what was published while nobody listened."""
        state, first = self._cache.state, None
        if self._replays and state.seq >= 0:
            # The same process still has our last batch, or later ones.
            with suppress(TimeoutError):
                async with aclosing(self._replayed(state.seq)) as batches:
                    first = await anext(batches, None)
                if first is None or self._shows_restart(first):
                    self._restart()
        # With no start time, only that very batch shows that the process is the same.
        if state.started is None and self._cache.state.seq >= 0 and not (first and first.seq == state.seq):
            self._restart()
        await self._replay()

    async def follow(self) -> None:
        while True:
            frames = await self._receive()
            if len(frames) != 3:
                self._cache.counts["unreadable"] += 1
                continue
            batch = _batch(frames)
            if self._shows_restart(batch) or batch.seq == 0 < self._cache.state.seq:
                self._restart()
            if batch.seq > self._cache.state.seq + 1:
                await self._replay()
            await self._apply(batch)

    async def _receive(self) -> list[zmq.Frame]:
        """It always suspends: streams must not wait for a backlog of events."""
        live = self._live
        if _has_input(live):
            await asyncio.sleep(0)
            with suppress(zmq.Again):
                return live.recv_multipart(zmq.NOBLOCK, copy=False)
        while True:
            if not self._listening:
                self._listening = True
                self._loop.add_reader(live.fileno(), self._wake)
            self._waiter = self._loop.create_future()
            await self._waiter
            with suppress(zmq.Again):
                return live.recv_multipart(zmq.NOBLOCK, copy=False)

    def _wake(self) -> None:
        if self._waiter is None or self._waiter.done():
            # Nobody waits, as during a replay, and the descriptor would stay readable.
            self._stop_listening()
        else:
            self._waiter.set_result(None)

    def _stop_listening(self) -> None:
        if self._listening:
            self._listening = False
            self._loop.remove_reader(self._live.fileno())

    def _shows_restart(self, batch: _Batch) -> bool:
        """A duplicate repeats an old number with its old time; a new process counts again, later."""
        state = self._cache.state
        return batch.seq <= state.seq and batch.timestamp > state.last_timestamp

    def _restart(self) -> None:
        log.info("%s restarted: its blocks are dropped from the index", self._name)
        self._cache.restart()

    async def _apply(self, batch: _Batch) -> None:
        cache, state = self._cache, self._cache.state
        if batch.seq <= state.seq:
            cache.counts["duplicate"] += 1
            return
        if batch.seq > state.seq + 1 > 0:
            if not cache.counts["gap"]:
                log.warning("%s: KV events were lost and could not be replayed", self._name)
            cache.counts["gap"] += 1
        for event in batch.events:
            cache.apply(event)
        if batch.large is not None:
            await self._apply_large(batch.large)
        state.seq, state.last_timestamp = batch.seq, max(batch.timestamp, state.last_timestamp)
        if state.first_timestamp is None:
            state.first_timestamp = batch.timestamp

    async def _apply_large(self, payload: memoryview) -> None:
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

    async def _replay(self) -> None:
        """Before 0.35 vLLM drops frames from a long replay: ask again from wherever it broke off."""
        for _ in range(REPLAY_ROUNDS if self._replays else 0):
            applied = 0
            try:
                async with aclosing(self._replayed(self._cache.state.seq + 1)) as batches:
                    async for batch in batches:
                        # The first may come late for good: older batches have aged out.
                        if applied and batch.seq > self._cache.state.seq + 1:
                            break
                        await self._apply(batch)
                        applied += 1
                    else:
                        return
            except TimeoutError:
                if not applied:
                    return

    async def _replayed(self, start: int) -> AsyncGenerator[_Batch]:
        """Raises TimeoutError if the worker cannot be found, or falls silent."""
        assert self._replays
        try:
            async with fair_timeout(REPLAY_TIMEOUT_SECONDS):
                addresses = await self._replays.resolve()
        except OSError:
            raise TimeoutError from None
        # A socket for each request, so that a late answer is never taken for the next one's.
        with context().socket(zmq.DEALER, socket_class=zmq.asyncio.Socket) as socket:
            connect(socket, addresses[0], MAX_REPLAYED_BATCHES)
            await socket.send_multipart([b"", start.to_bytes(8, "big")])
            while await socket.poll(REPLAY_TIMEOUT_SECONDS * 1000) or _has_input(socket):
                frames = await socket.recv_multipart(copy=False)
                if len(frames) < 3 or (batch := _batch(frames)).seq == _END_OF_REPLAY:
                    return
                yield batch
                await asyncio.sleep(0)
        raise TimeoutError


def _batch(frames: list[zmq.Frame]) -> _Batch:
    # Counted from the end: replies carry a topic frame only in newer versions.
    seq = int.from_bytes(frames[-2].buffer[-8:], "big")
    payload = frames[-1].buffer
    if len(payload) > SMALL_BATCH_BYTES:
        return _Batch(seq, batch_timestamp(payload), large=payload)
    decoded = decode_batch(seq, payload)
    return _Batch(seq, decoded.timestamp, decoded.events)


def _has_input(socket: zmq.Socket[bytes]) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & zmq.POLLIN)
