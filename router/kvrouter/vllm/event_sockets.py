"""vLLM's two ZeroMQ sockets: one publishes batches of KV events, and the other replays those missed."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import cache
from typing import Any

import zmq
import zmq.asyncio
from msgspec import Struct

from kvrouter.hosts import Host
from kvrouter.http.urls import host_and_port
from kvrouter.turns import fair_timeout
from kvrouter.vllm.event_pieces import batch_timestamp
from kvrouter.vllm.kv_events import Batch, decode_batch

# A rank takes one, and another during a replay. ZeroMQ's own default is 1,023.
MAX_SOCKETS = 65_535
# ZeroMQ bounds a queue only by count, so it is short. A backlog waits in TCP and at the publisher.
MAX_QUEUED_BATCHES = 4
# As many as vLLM keeps for replays. It drops those that are not taken at once.
MAX_REPLAYED_BATCHES = 10_000
REPLAY_TIMEOUT_SECONDS = 2.0
REPLAY_ROUNDS = 20
SMALL_BATCH_BYTES = 64 << 10

_END_OF_REPLAY = 2**64 - 1


class LargeBatch(Struct):
    """It is still encoded, so that it can be decoded and applied in pieces."""

    seq: int
    timestamp: float
    payload: memoryview


class Endpoint:
    """ZeroMQ is given addresses, never names: its lookups would hold up all of its sockets."""

    def __init__(self, text: str) -> None:
        self.text = text
        host, _, self._port = text.removeprefix("tcp://").rpartition(":")
        self._host = Host(host.strip("[]"))
        self.has_name = text.startswith("tcp://") and bool(host) and not self._host.is_address

    async def resolve(self) -> list[str]:
        """IPv4 comes first, which is what vLLM binds. Raises OSError."""
        if not self.has_name:
            return [self.text]
        addresses = sorted(await self._host.addresses(), key=lambda address: ":" in address)
        return [f"tcp://{host_and_port(address, self._port)}" for address in addresses]


class LiveSocket:
    """Receives batches as they are published.

    It watches a plain socket's descriptor itself. With zmq.asyncio a batch would cost 70 µs more, which is
    3% of a new 8k-token prompt.
    """

    def __init__(self) -> None:
        self.address: str | None = None
        self._socket: zmq.Socket[bytes] = _context().socket(zmq.SUB)
        self._socket.subscribe(b"")
        self._loop = asyncio.get_running_loop()
        self._listening = False
        self._waiter: asyncio.Future[None] | None = None

    def connect(self, address: str) -> None:
        """In place of the last address. Raises ZMQError."""
        if self.address:
            self._socket.disconnect(self.address)
            self.address = None
        _connect(self._socket, address, MAX_QUEUED_BATCHES)
        self.address = address
        self._wake()  # using the socket may have swallowed its signal

    def close(self) -> None:
        self._stop_listening()
        self._socket.close()

    async def receive(self) -> Batch | LargeBatch | None:
        """None for a message that is no batch."""
        frames = await self._receive_frames()
        if len(frames) != 3:
            return None
        return _read_batch(frames)

    async def _receive_frames(self) -> list[zmq.Frame]:
        """It always suspends: streams must not wait for a backlog of events."""
        if _has_input(self._socket):
            await asyncio.sleep(0)
        else:
            await self._wait_for_signal()
        while True:
            with suppress(zmq.Again):
                return self._socket.recv_multipart(zmq.NOBLOCK, copy=False)
            await self._wait_for_signal()

    def _wait_for_signal(self) -> asyncio.Future[None]:
        if not self._listening:
            self._listening = True
            self._loop.add_reader(self._socket.fileno(), self._wake)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is None or self._waiter.done():
            # Nobody waits, as during a replay, and the descriptor would stay readable.
            self._stop_listening()
        else:
            self._waiter.set_result(None)

    def _stop_listening(self) -> None:
        if self._listening:
            self._listening = False
            self._loop.remove_reader(self._socket.fileno())


class Replays:
    """Asks a worker for batches that it has already published."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = Endpoint(endpoint)

    async def first_from(self, seq: int) -> Batch | LargeBatch | None:
        """That batch, or the oldest that the worker has after it. Raises TimeoutError."""
        async with aclosing(self._ask(seq)) as batches:
            return await anext(batches, None)

    async def missed(self, next_seq: Callable[[], int]) -> AsyncGenerator[Batch | LargeBatch]:
        """All from the one that the caller needs next, for as long as the worker answers.

        Before 0.35 vLLM drops frames from a long replay, so it is asked again from wherever that broke off.
        """
        for _ in range(REPLAY_ROUNDS):
            begun = False
            try:
                async with aclosing(self._ask(next_seq())) as batches:
                    async for batch in batches:
                        # The first may come late for good: older batches have aged out.
                        if begun and batch.seq > next_seq():
                            break
                        yield batch
                        begun = True
                    else:
                        return
            except TimeoutError:
                if not begun:
                    return

    async def _ask(self, start: int) -> AsyncGenerator[Batch | LargeBatch]:
        """Raises TimeoutError if the worker cannot be found, or falls silent."""
        try:
            async with fair_timeout(REPLAY_TIMEOUT_SECONDS):
                addresses = await self._endpoint.resolve()
        except OSError:
            raise TimeoutError from None
        # A socket for each request, so that a late answer is never taken for the next one's.
        with _context().socket(zmq.DEALER, socket_class=zmq.asyncio.Socket) as socket:
            _connect(socket, addresses[0], MAX_REPLAYED_BATCHES)
            await socket.send_multipart([b"", start.to_bytes(8)])
            while await socket.poll(REPLAY_TIMEOUT_SECONDS * 1000) or _has_input(socket):
                frames = await socket.recv_multipart(copy=False)
                if len(frames) < 3:
                    return
                batch = _read_batch(frames)
                if batch.seq == _END_OF_REPLAY:
                    return
                yield batch
                await asyncio.sleep(0)
        raise TimeoutError


def _read_batch(frames: list[zmq.Frame]) -> Batch | LargeBatch:
    """A topic, a sequence number and a payload. A replay has the topic only in newer versions."""
    seq = int.from_bytes(frames[-2].buffer[-8:])
    payload = frames[-1].buffer
    if len(payload) > SMALL_BATCH_BYTES:
        return LargeBatch(seq, batch_timestamp(payload), payload)
    return decode_batch(seq, payload)


@cache
def _context() -> "zmq.Context[Any]":
    """Not ZeroMQ's shared one, whose limit is fixed once anything has used it."""
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, min(MAX_SOCKETS, int(context.get(zmq.SOCKET_LIMIT))))
    context.setsockopt(zmq.LINGER, 0)
    return context


def _connect(socket: zmq.Socket[Any], address: str, queued_batches: int) -> None:
    socket.rcvhwm = queued_batches
    socket.ipv6 = "[" in address
    # The stream has no heartbeat: without keepalives a vanished host is never reconnected.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 10
    socket.tcp_keepalive_intvl = 2
    socket.connect(address)


def _has_input(socket: zmq.Socket[bytes]) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & zmq.POLLIN)
