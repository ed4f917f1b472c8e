"""Joins a client's WebSocket to a server's. The frames pass unread."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress

from kvrouter.http.errors import HttpError, UpstreamError
from kvrouter.http.exchange import ReplyWriter
from kvrouter.http.upstream import Pool

MAX_HEAD_BYTES = 64 << 10
HEAD_SECONDS = 30.0
_HEAD = b"GET %b%b HTTP/1.1\r\nhost: %b\r\nconnection: Upgrade\r\nupgrade: websocket\r\n%b\r\n"


class Refused(HttpError):
    """The server answered the handshake with an error."""


class _End(asyncio.Protocol):
    """Writes what it reads to the other end, and keeps it until there is one."""

    def __init__(self, stirred: asyncio.Event) -> None:
        self.transport: asyncio.Transport
        self.other: asyncio.Transport | None = None
        self.kept = b""
        self.lost = False
        self._stirred = stirred

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if self.other is None:
            self.kept += data
            self._stirred.set()
        elif not self.other.is_closing():
            self.other.write(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        self._stirred.set()

    def pause_writing(self) -> None:
        if self.other:
            self.other.pause_reading()

    def resume_writing(self) -> None:
        if self.other:
            self.other.resume_reading()


async def tunnel(
    pool: Pool, target: bytes, headers: bytes, client: ReplyWriter, on_open: Callable[[], None]
) -> None:
    """Raises UpstreamError or Refused before the server has agreed."""
    stirred = asyncio.Event()
    far = _End(stirred)
    near = _End(stirred)
    await pool.connect(far)
    try:
        far.transport.write(_HEAD % (pool.base, target, pool.host, headers))
        # A client gets the connection only once it has stopped being HTTP, or it could reach any route.
        status = await _status(far, stirred)
        if status != 101:
            raise Refused(status, "The server refused the WebSocket.")
        on_open()
        with client.switched_to(near):
            far.other = near.transport
            near.other = far.transport
            far.data_received(far.kept)
            while not (far.lost or near.lost):
                stirred.clear()
                await stirred.wait()
    finally:
        far.transport.close()


async def _status(far: _End, stirred: asyncio.Event) -> int:
    with suppress(TimeoutError):
        async with asyncio.timeout(HEAD_SECONDS):
            while not (far.lost or b"\r\n\r\n" in far.kept or len(far.kept) > MAX_HEAD_BYTES):
                stirred.clear()
                await stirred.wait()
    if not (line := re.match(rb"HTTP/1\.1 (101|[45]\d\d) .*?\r\n\r\n", far.kept, re.DOTALL)):
        raise UpstreamError("it did not answer the WebSocket's handshake")
    return int(line[1])
