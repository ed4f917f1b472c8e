"""Follows one worker's ZMQ event stream into its cache mirror, through gaps, duplicates and restarts."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import zmq
import zmq.asyncio

from kvrouter.index.cache import WorkerCache
from kvrouter.index.events import Batch, EventSource, decode_batch

log = logging.getLogger("kvrouter.index")

REPLAY_TIMEOUT_MS = 2000
REPLAY_ROUNDS = 20
MAX_QUEUED_BATCHES = 100_000
_END_OF_REPLAY = b"\xff" * 8
_Socket = TypeVar("_Socket", bound=zmq.Socket[Any])


class Subscriber:
    """Connects at once, so that batches queue up while the stored index is still loading."""

    def __init__(self, name: str, source: EventSource, cache: WorkerCache) -> None:
        self._name, self._source, self._cache = name, source, cache
        # A plain socket, which receives at a third of the cost.
        self._live: zmq.Socket[bytes] = _connect(zmq.Context.instance().socket(zmq.SUB), source.endpoint)
        self._live.subscribe(b"")
        self._loop, self._listening = asyncio.get_running_loop(), False
        self._waiter: asyncio.Future[None] | None = None

    def close(self) -> None:
        self._stop_listening()
        self._live.close()

    async def catch_up(self) -> None:
        """Replay what was published while nobody listened."""
        state, first = self._cache.state, None
        if self._source.replay_endpoint and state.seq >= 0:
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
            self._apply(batch)

    async def _receive(self) -> list[bytes]:
        """It always suspends: streams must not wait for a backlog of events."""
        live = self._live
        if _has_input(live):
            await asyncio.sleep(0)
            return live.recv_multipart()
        while True:
            if not self._listening:
                self._listening = True
                self._loop.add_reader(live.fileno(), self._wake)
            self._waiter = self._loop.create_future()
            await self._waiter
            with suppress(zmq.Again):
                return live.recv_multipart(zmq.NOBLOCK)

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

    def _shows_restart(self, batch: Batch) -> bool:
        """A duplicate repeats an old number with its old time; a new process counts again, later."""
        state = self._cache.state
        return batch.seq <= state.seq and batch.timestamp > state.last_timestamp

    def _restart(self) -> None:
        log.info("%s restarted: its blocks are dropped from the index", self._name)
        self._cache.restart()

    def _apply(self, batch: Batch) -> None:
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
        state.seq, state.last_timestamp = batch.seq, max(batch.timestamp, state.last_timestamp)
        if state.first_timestamp is None:
            state.first_timestamp = batch.timestamp

    async def _replay(self) -> None:
        """Before 0.35 vLLM drops frames from a long replay: ask again from wherever it broke off."""
        for _ in range(REPLAY_ROUNDS if self._source.replay_endpoint else 0):
            applied = 0
            try:
                async with aclosing(self._replayed(self._cache.state.seq + 1)) as batches:
                    async for batch in batches:
                        # The first may come late for good: older batches have aged out.
                        if applied and batch.seq > self._cache.state.seq + 1:
                            break
                        self._apply(batch)
                        applied += 1
                    else:
                        return
            except TimeoutError:
                if not applied:
                    return

    async def _replayed(self, start: int) -> AsyncGenerator[Batch]:
        assert self._source.replay_endpoint
        # A socket for each request, so that a late answer is never taken for the next one's.
        with _connect(
            zmq.asyncio.Context.instance().socket(zmq.DEALER), self._source.replay_endpoint
        ) as socket:
            await socket.send_multipart([b"", start.to_bytes(8, "big")])
            while await socket.poll(REPLAY_TIMEOUT_MS):
                frames = await socket.recv_multipart()
                if len(frames) < 3 or frames[-2] == _END_OF_REPLAY:
                    return
                yield _batch(frames)
                await asyncio.sleep(0)
        raise TimeoutError


def _batch(frames: list[bytes]) -> Batch:
    # Counted from the end: replies carry a topic frame only in newer versions.
    return decode_batch(int.from_bytes(frames[-2][-8:], "big"), frames[-1])


def _has_input(socket: zmq.Socket[bytes]) -> bool:
    return socket.get(zmq.EVENTS) != 0


def _connect(socket: _Socket, endpoint: str) -> _Socket:
    socket.linger = 0
    socket.rcvhwm = MAX_QUEUED_BATCHES
    socket.ipv6 = "[" in endpoint
    # The stream has no heartbeat: without keepalives a vanished host is never reconnected.
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 10, 2
    try:
        socket.connect(endpoint)
    except zmq.ZMQError:
        socket.close()
        raise
    return socket
