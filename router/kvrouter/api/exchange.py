"""One request on a client's connection, and the writing of its reply."""

import asyncio
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from urllib.parse import unquote

from kvrouter.dispatch.client import Client
from kvrouter.dispatch.headers import lines
from kvrouter.fleet.upstream import HIGH_WATER_BYTES, Headers

CLIENT_LEFT = 499  # nginx's status for it; never sent
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class Exchange(Client):
    __slots__ = (
        *("_chunked", "_chunks", "_head", "_transport", "_unread", "_waiter", "answered", "arrival"),
        *(
            "expects_continue",
            "headers",
            "id",
            "interruption",
            "keep_alive",
            "method",
            "old_http",
            "path",
            "query",
        ),
        *("received", "task"),
    )

    def __init__(
        self, transport: asyncio.Transport, method: bytes, path: bytes, query: bytes, headers: Headers
    ) -> None:
        super().__init__()
        self.method, self.query, self.headers = method, query, headers
        self.path = unquote(path.decode("latin-1"))
        self.arrival, self.id = time.monotonic(), random.randbytes(12).hex()
        self.keep_alive = self.old_http = self.expects_continue = False
        self.received = self.answered = False  # all of the request, and all of the reply
        self.task: asyncio.Task[None] | None = None
        self.interruption = 0  # the status that says why its task was cancelled
        self._transport, self._chunks, self._unread = transport, list[bytes](), 0
        self._head, self._chunked = b"", False
        self._waiter: asyncio.Future[None] | None = None

    def interrupt(self, status: int) -> None:
        if self.task and not self.interruption:
            self.interruption = status
            self.task.cancel()

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def add_body(self, chunk: bytes) -> None:
        if not self.status:
            self._chunks.append(chunk)
            self._unread += len(chunk)
            if self._unread > 4 * HIGH_WATER_BYTES:
                self._transport.pause_reading()
            self.wake()

    async def read(self) -> bytes:
        """More of the body. It is all there if `received` is set when this returns."""
        while not (self._chunks or self.received):
            if self.expects_continue:
                self.expects_continue = False
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await self._wait()
        if self._unread > 4 * HIGH_WATER_BYTES:
            self._transport.resume_reading()
        data, self._chunks, self._unread = b"".join(self._chunks), [], 0
        return data

    def start(self, status: int, headers: Headers, length: int | None = None) -> None:
        self.status, self._chunked = status, length is None and not self.old_http
        # A client that waits for leave to send its body will now send none.
        if self.old_http or (self.expects_continue and not self.received):
            self.keep_alive = False
        framing = (
            b"transfer-encoding: chunked\r\n" * self._chunked
            if length is None
            else b"content-length: %d\r\n" % length
        )
        worker, prefiller = self.served_by
        framing += b"x-request-id: %b\r\n" % self.id.encode()
        if worker:
            framing += b"x-kvrouter-worker: %b\r\n" % worker.encode()
        if prefiller:
            framing += b"x-kvrouter-prefiller: %b\r\n" % prefiller.encode()
        closing = b"" if self.keep_alive else b"connection: close\r\n"
        self._head = b"HTTP/1.1 %d %b\r\n%b%b%b\r\n" % (
            status,
            _PHRASES.get(status, b""),
            lines(headers),
            framing,
            closing,
        )

    def write(self, chunk: bytes, last: bool = False) -> None:
        if self.tally:
            self.tally(chunk)
        if self._chunked and chunk:
            chunk = b"%x\r\n%b\r\n" % (len(chunk), chunk)
        if last:
            self.answered = True
            chunk = b"" if self.method == b"HEAD" else chunk + b"0\r\n\r\n" * self._chunked
        if self._head:
            chunk, self._head = self._head + chunk, b""
        if not self._transport.is_closing():
            self._transport.write(chunk)

    @contextmanager
    def switched_to(self, protocol: asyncio.Protocol) -> Iterator[None]:
        transport, http = self._transport, self._transport.get_protocol()
        self.status, self.keep_alive = 101, False
        transport.set_protocol(protocol)
        protocol.connection_made(transport)
        try:
            yield
        finally:
            if transport.is_closing():
                self.task = None  # it has nothing left to be interrupted in
                http.connection_lost(None)
            else:
                transport.set_protocol(http)

    async def drained(self) -> None:
        while self.blocked:
            await self._wait()

    async def _wait(self) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter
