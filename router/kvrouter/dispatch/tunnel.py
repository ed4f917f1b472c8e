"""Joins a client's WebSocket to a worker's. The frames pass unread."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress

import msgspec

from kvrouter.dispatch import sse
from kvrouter.dispatch.client import Client
from kvrouter.dispatch.failures import ErrorReply
from kvrouter.http.errors import UpstreamError
from kvrouter.http.upstream import Pool

MAX_HEAD_BYTES = 64 << 10
HEAD_SECONDS = 30.0
_HEAD = b"GET %b%b HTTP/1.1\r\nhost: %b\r\nconnection: Upgrade\r\nupgrade: websocket\r\n%b\r\n"


class _End(asyncio.Protocol):
    """Writes what it reads to the other end, and keeps it until there is one."""

    def __init__(self, stirred: asyncio.Event) -> None:
        self.transport: asyncio.Transport
        self.other: asyncio.Transport | None = None
        self.kept, self.lost, self._stirred = b"", False, stirred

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
    pool: Pool, target: bytes, headers: bytes, client: Client, progress: Callable[[int], None]
) -> None:
    """Raises UpstreamError or ErrorReply before the worker has agreed."""
    stirred = asyncio.Event()
    far, near = _End(stirred), _End(stirred)
    await pool.connect(far)
    try:
        far.transport.write(_HEAD % (pool.base, target, pool.host, headers))
        # A client gets the connection only once it has stopped being HTTP, or it could reach any route.
        if (status := await _status(far, stirred)) != 101:
            error = {
                "message": "The worker refused the WebSocket.",
                "type": "invalid_request_error",
                "code": status,
            }
            raise ErrorReply(status, sse.JSON_HEADERS, msgspec.json.encode({"error": error}))
        progress(1)
        with client.switched_to(near):
            far.other, near.other = near.transport, far.transport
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
