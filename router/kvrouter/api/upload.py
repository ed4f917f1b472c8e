"""Reads a request's body, and inflates it if it is compressed, under the limits on size."""

import asyncio
import zlib
from collections.abc import Iterator

from kvrouter.api.admission import Permit
from kvrouter.api.errors import ApiError
from kvrouter.api.exchange import Exchange

# Inflated between two turns of the event loop.
STEP_BYTES = 1 << 20
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class _Inflater:
    def __init__(self) -> None:
        self.stream = zlib.decompressobj(_GZIP_OR_ZLIB)

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (len(piece) == STEP_BYTES and not self.stream.eof):
            if self.stream.eof:  # gzip may have several members
                self.stream = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = self.stream.decompress(data, STEP_BYTES)
            except zlib.error as error:
                raise ApiError(400, f"The request body cannot be inflated: {error}") from None
            data = self.stream.unused_data if self.stream.eof else self.stream.unconsumed_tail
            yield piece


async def read_body(exchange: Exchange, limit: int, permit: Permit) -> bytes:
    """Raises ApiError. What its headers rule out is refused before any of it is read."""
    if exchange.received and b"content-encoding" not in exchange.named:
        _check_size(len(data := exchange.take()), limit)
        permit.hold(len(data))
        return data
    encoding = exchange.named.get(b"content-encoding", b"").lower()
    if encoding not in (b"", b"identity", b"gzip", b"x-gzip", b"deflate"):
        accepted = [(b"accept-encoding", b"gzip, deflate")]
        raise ApiError(415, "A request may be compressed with gzip or deflate only.", headers=accepted)
    inflater = _Inflater() if encoding not in (b"", b"identity") else None
    if not exchange.received:
        _check_size(declared := int(exchange.named.get(b"content-length") or 0), limit)
        permit.check_room(declared)
    pieces, received, size, last = [], 0, 0, False
    while not last:
        data, last = await exchange.read(), exchange.received
        _check_size(received := received + len(data), limit)
        for piece in inflater.feed(data) if inflater else (data,):
            _check_size(size := size + len(piece), limit)
            permit.hold(len(piece))
            pieces.append(piece)
            if inflater:
                await asyncio.sleep(0)
    if inflater and not inflater.stream.eof:
        raise ApiError(400, "The request body cannot be inflated: it ends early")
    return b"".join(pieces)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"The request body is over the limit of {limit} bytes.")
