"""Reads a request's body, and inflates it if it is compressed, under the limits on size."""

import asyncio
import zlib
from collections.abc import Iterator
from io import BytesIO
from typing import Protocol

from kvrouter.http.errors import HttpError
from kvrouter.http.exchange import Exchange
from kvrouter.pieces import taken_from

# Inflated between two turns of the event loop.
STEP_BYTES = 1 << 20
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Allowance(Protocol):
    """The memory that a request may take. Both raise HttpError if there is too little."""

    def check_room(self, size: int) -> None: ...

    def hold(self, size: int) -> None: ...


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
                raise HttpError(400, f"The request body cannot be inflated: {error}") from None
            data = self.stream.unused_data if self.stream.eof else self.stream.unconsumed_tail
            yield piece


async def read_body(exchange: Exchange, limit: int, allowance: Allowance) -> bytes:
    """Raises HttpError. What its headers rule out is refused before any of it is read."""
    inflater = _inflater_for(exchange.head.named.get(b"content-encoding", b""))
    if exchange.received and not inflater:
        # Most bodies come with their headers, and need no buffer.
        data = exchange.take()
        _check_size(len(data), limit)
        allowance.hold(len(data))
        return data
    body = BytesIO()
    try:
        await _read_into(body, exchange, inflater, limit, allowance)
    finally:
        data = taken_from(body)  # an upload that broke off may be huge too
    return data


async def _read_into(
    body: BytesIO, exchange: Exchange, inflater: _Inflater | None, limit: int, allowance: Allowance
) -> None:
    if not exchange.received:
        declared = int(exchange.head.named.get(b"content-length") or 0)
        _check_size(declared, limit)
        allowance.check_room(declared)
    received = 0
    size = 0
    last = False
    while not last:
        data = await exchange.read()
        last = exchange.received
        received += len(data)
        _check_size(received, limit)
        for piece in inflater.feed(data) if inflater else [data]:
            size += len(piece)
            _check_size(size, limit)
            allowance.hold(len(piece))
            body.write(piece)
            if inflater:
                await asyncio.sleep(0)
    if inflater and not inflater.stream.eof:
        raise HttpError(400, "The request body cannot be inflated: it ends early")


def _inflater_for(encoding: bytes) -> _Inflater | None:
    if encoding.lower() in (b"", b"identity"):
        return None
    if encoding.lower() in (b"gzip", b"x-gzip", b"deflate"):
        return _Inflater()
    accepted = [(b"accept-encoding", b"gzip, deflate")]
    raise HttpError(415, "A request may be compressed with gzip or deflate only.", headers=accepted)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HttpError(413, f"The request body is over the limit of {limit} bytes.")
