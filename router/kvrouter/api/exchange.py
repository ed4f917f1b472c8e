"""One request on a client's connection, and the writing of its reply."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from kvrouter.dispatch.client import Client
from kvrouter.dispatch.headers import lines
from kvrouter.http.headers import Headers
from kvrouter.http.upstream import HIGH_WATER_BYTES

MAX_UNREAD_BYTES = 4 * HIGH_WATER_BYTES
CLIENT_LEFT = 499  # nginx's status for it; never sent
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Exchange(Client):
    transport: asyncio.Transport
    id: str
    arrival: float = 0.0
    method: bytes = b""
    path: str = ""
    query: bytes = b""
    headers: Headers = []
    named: dict[bytes, bytes] = {}  # the headers by name; of a repeated one, the last
    keep_alive: bool = False
    old_http: bool = False
    expects_continue: bool = False
    received: bool = False  # all of the request
    answered: bool = False  # all of the reply
    task: asyncio.Task[None] | None = None
    interruption: int = 0  # the status that says why its task was cancelled
    _chunks: list[bytes] = []
    _unread: int = 0
    _head: bytes = b""
    _chunked: bool = False
    _waiter: asyncio.Future[None] | None = None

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
            if self._unread > MAX_UNREAD_BYTES:
                self.transport.pause_reading()
            if self._waiter:
                self.wake()

    async def read(self) -> bytes:
        """More of the body. It is all there if `received` is set when this returns."""
        while not (self._chunks or self.received):
            if self.expects_continue:
                self.expects_continue = False
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await self._wait()
        return self.take()

    def take(self) -> bytes:
        if self._unread > MAX_UNREAD_BYTES:
            self.transport.resume_reading()
        data, self._chunks, self._unread = b"".join(self._chunks), [], 0
        return data

    def start(self, status: int, headers: Headers, length: int | None = None) -> None:
        self.status, (worker, prefiller) = status, self.shown_as
        head = f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\nx-request-id: {self.id}\r\n"
        if worker:
            head += f"x-kvrouter-worker: {worker}\r\n"
        if prefiller:
            head += f"x-kvrouter-prefiller: {prefiller}\r\n"
        if self.may_harm and status >= 400:
            head += "x-should-retry: false\r\n"  # the openai and anthropic clients would try twice more
        if length is not None:
            head += f"content-length: {length}\r\n"
        elif not self.old_http:
            self._chunked = True
            head += "transfer-encoding: chunked\r\n"
        # A client that waits for leave to send its body will now send none.
        if not self.keep_alive or self.old_http or (self.expects_continue and not self.received):
            self.keep_alive = False
            head += "connection: close\r\n"
        self._head = b"%b%b\r\n" % (head.encode(), lines(headers))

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
        if not self.transport.is_closing():
            self.transport.write(chunk)

    @contextmanager
    def switched_to(self, protocol: asyncio.Protocol) -> Iterator[None]:
        transport, http = self.transport, self.transport.get_protocol()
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
