"""Decodes a large batch of KV events in pieces, each of a few milliseconds and little memory. No I/O.

A large event becomes several smaller ones, which leave a mirror as the whole would.
"""

import re
from collections.abc import Generator, Iterator
from copy import copy
from itertools import chain, islice
from typing import Any

import msgspec

from kvrouter.vllm.kv_events import MALFORMED, Event, Stored, Unreadable, decode_event, label, name_fields

PIECE_BYTES = 128 << 10
PIECE_BLOCKS = 2048
PIECE_TOKENS = 32_768
MAX_PIECE_EVENTS = 256
MAX_FIELDS = 64

# MessagePack's type codes.
_ARRAY16 = 0xDC
_ARRAY32 = 0xDD
_MAP16 = 0xDE
_MAP32 = 0xDF

_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")
_skip = msgspec.msgpack.Decoder(msgspec.Raw).decode
_unpack = msgspec.msgpack.Decoder().decode


class _Cursor:
    """A place in MessagePack data."""

    def __init__(self, data: memoryview) -> None:
        self._data = data

    def enter(self) -> tuple[bool, int]:
        """Step into an array or a map. Returns whether it is a map, and its length."""
        code = self._data[0]
        if 0x80 <= code <= 0x9F:  # a short one, whose length is in its code
            self._data = self._data[1:]
            return code < 0x90, code & 0x0F
        width = {_ARRAY16: 2, _ARRAY32: 4, _MAP16: 2, _MAP32: 4}[code]
        length = int.from_bytes(self._data[1 : 1 + width])
        self._data = self._data[1 + width :]
        return code >= _MAP16, length

    def take(self, most: int) -> tuple[int, bytes]:
        """Up to `most` values that fit in a piece: how many, and an array of them. 0 if not one does."""
        count = min(most, PIECE_BYTES)
        while count:
            header = bytes([_ARRAY32]) + count.to_bytes(4)
            window = header + self._data[:PIECE_BYTES]
            if end := _end_of_value(window):
                self._data = self._data[end - len(header) :]
                return count, window[:end]
            count //= 2
        return 0, b""

    def take_one(self) -> Any:
        return _unpack(self.take(1)[1])[0]

    def parts(self, length: int) -> Iterator[bytes]:
        """The next `length` values, as arrays."""
        count = PIECE_TOKENS
        while length:
            count, part = self.take(min(length, count))
            if not count:
                raise ValueError("an item is too large, or cut short")
            length -= count
            yield part


def _end_of_value(data: bytes) -> int | None:
    """msgspec reads no streams, but it says where a value ended if more follows."""
    try:
        _skip(data)
    except msgspec.DecodeError as error:
        if trailing := _TRAILING.search(str(error)):
            return int(trailing[1])
        return None
    return len(data)


class _LongArray:
    """An array that is decoded only as it is iterated."""

    def __init__(self, start: _Cursor, length: int, last: Any) -> None:
        self._start = start
        self._length = length
        self._last = last

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(map(_unpack, copy(self._start).parts(self._length)))

    def __reversed__(self) -> Iterator[Any]:
        """Only the last item is known."""
        yield self._last


def batch_timestamp(payload: memoryview) -> float:
    """0 if it cannot be read."""
    try:
        cursor = _Cursor(payload)
        cursor.enter()
        return float(cursor.take_one())
    except MALFORMED:
        return 0.0


def batch_pieces(payload: memoryview) -> Iterator[list[Event]]:
    """Never raises. A piece is empty where the work was only to find the next."""
    try:
        cursor = _Cursor(payload)
        cursor.enter()
        cursor.take_one()
        _, left = cursor.enter()
        while left:
            count, part = cursor.take(min(left, MAX_PIECE_EVENTS))
            if count:
                yield [decode_event(event) for event in _unpack(part)]
                left -= count
            else:
                fields = yield from _read_large_event(cursor)
                yield from ([event] for event in _split(fields))
                left -= 1
    except MALFORMED:
        yield [Unreadable()]


def _read_large_event(cursor: _Cursor) -> Generator[list[Event], None, dict[str, Any]]:
    is_map, length = cursor.enter()
    if length > MAX_FIELDS:
        raise ValueError("too many fields")
    if is_map:
        length *= 2  # a name and a value for each field
    values = []
    for _ in range(length):
        count, part = cursor.take(1)
        if count:
            values.append(_unpack(part)[0])
            continue
        _, items = cursor.enter()
        start = copy(cursor)
        for part in cursor.parts(items):  # noqa: B007 (the last is used below)
            yield []
        values.append(_LongArray(start, items, _unpack(part)[-1]))
    if is_map:
        return dict(zip(values[::2], values[1::2], strict=True))
    return name_fields(values)


def _split(fields: dict[str, Any]) -> Iterator[Event]:
    all_hashes = fields.get("block_hashes")
    if not all_hashes:
        yield decode_event({"type": fields.get("type"), "block_hashes": all_hashes})
        return
    block_size = int(fields.get("block_size") or 0)
    all_tokens = fields.get("token_ids") or ()
    if len(all_tokens) == len(all_hashes) * block_size > 0:
        step = min(PIECE_BLOCKS, max(1, PIECE_TOKENS // block_size))
        tokens_a_step = step * block_size
    else:
        step = PIECE_BLOCKS
        tokens_a_step = 0  # they do not describe these blocks
    hashes = iter(all_hashes)
    tokens = iter(all_tokens)
    extra_keys = iter(fields.get("extra_keys") or ())
    parent = fields.get("parent_block_hash")
    chain_end = None
    if parent is None:
        chain_end = label(next(reversed(all_hashes)))
    opaque = False
    while part := list(islice(hashes, step)):
        own_fields = {
            "block_hashes": part,
            "parent_block_hash": parent,
            "token_ids": list(islice(tokens, tokens_a_step)),
            "extra_keys": list(islice(extra_keys, step)),
        }
        event = decode_event(fields | own_fields)
        if isinstance(event, Stored):
            event.whole_blocks = len(all_hashes)
            event.chain_end = chain_end
            if opaque:
                event.opaque_from = 0
            opaque = event.opaque_from is not None
        yield event
        parent = part[-1]
