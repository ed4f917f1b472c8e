"""Reads and writes large JSON in short steps, so that the event loop runs beside the thread that does it.

An array or object is cut at its own commas into runs. A run is either short, and goes to msgspec, or it is
one long member, which is cut in the same way if it is wanted.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import DecodeError, Raw

from kvrouter.pieces import PIECE_BYTES, Buffer, joined, pieces

# JSON of up to this size goes to msgspec in one call.
WHOLE_BYTES = 1 << 20
# Bounds on what becomes Python objects, since those are collected and freed in single calls.
MAX_DECODED_BYTES = 32 << 20
MAX_DECODED_MARKS = 1_250_000  # room for a million token ids
# Each level of a long member is scanned again.
MAX_LONG_DEPTH = 16
# Of a string beyond ASCII, which takes up to four bytes a character. No longer text is tokenized.
MAX_WIDE_CHARS = 4 << 20
MAX_FIELDS = 10_000
_ITEMS_AT_ONCE = 16_384
_LONGEST_ESCAPE = len(rb"\ud83d\ude00")

_split = msgspec.json.Decoder(dict[str, Raw]).decode
_split_list = msgspec.json.Decoder(list[Raw]).decode
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode

_SPACE = b" \t\r\n"
_NAME = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_NOT_MARKS = bytes(set(range(256)) - set(b"[]{},:"))
_IS_STRUCTURE = bytes(byte in b'[]{},"' for byte in range(256))
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")


class TooLarge(Exception):
    """It may be valid, but it is beyond the bounds on decoding."""


def count_marks(data: Buffer) -> int:
    """Brackets, commas and colons. Those in strings count too, since a string may hold more JSON."""
    return sum(len(piece.translate(None, _NOT_MARKS)) for piece in pieces(data))


def is_too_large(data: Buffer) -> bool:
    if len(data) <= WHOLE_BYTES:
        return False
    return len(data) > MAX_DECODED_BYTES or count_marks(data) > MAX_DECODED_MARKS


def decode(data: Buffer, depth: int = 0) -> Any:
    """Raises TooLarge, or what msgspec raises."""
    if len(data) <= WHOLE_BYTES:
        return _decode(data)
    if depth == MAX_LONG_DEPTH:
        raise TooLarge
    view = _stripped(memoryview(data))
    if bytes(view[:1]) == b"[":
        items = []
        for run in _runs(view, b"[]"):
            if len(run) <= PIECE_BYTES:
                items += _decode(b"[%b]" % bytes(run))
            else:
                items.append(decode(run, depth + 1))
        return items
    if bytes(view[:1]) == b"{":
        members: dict[str, Any] = {}
        for run in _runs(view, b"{}"):
            if len(run) <= PIECE_BYTES:
                members |= _decode(b"{%b}" % bytes(run))
            else:
                name, value = _member(run)
                members[name] = decode(value, depth + 1)
        return members
    if len(view) > 1 and bytes(view[:1]) == b'"' and bytes(view[-1:]) == b'"':
        return _decode_string(view[1:-1])
    return _decode(view)


def split_object(data: Buffer) -> dict[str, Raw]:
    """Raises what msgspec raises. Of a long value, only the strings and brackets are checked."""
    if len(data) <= WHOLE_BYTES:
        return _few(_split(data))
    fields: dict[str, Raw] = {}
    for run in _runs(_stripped(memoryview(data)), b"{}"):
        if len(run) <= PIECE_BYTES:
            fields |= _split(b"{%b}" % bytes(run))
        else:
            name, value = _member(run)
            fields[name] = Raw(value)
        _few(fields)
    return fields


def split_array(data: Buffer) -> Iterator[Raw]:
    """Raises what msgspec raises."""
    if len(data) <= PIECE_BYTES:
        yield from _split_list(data)
        return
    for run in _runs(_stripped(memoryview(data)), b"[]"):
        if len(run) <= PIECE_BYTES:
            yield from _split_list(b"[%b]" % bytes(run))
        else:
            yield Raw(run)


def encode_object(fields: Mapping[str, object]) -> bytes:
    """Its long values must be Raw."""
    parts: list[Buffer] = []
    for name, value in fields.items():
        if not isinstance(value, Raw):
            value = Raw(_encode(value))
        parts += [b",", _encode(name), b":", value]
    return joined([b"{", *parts[1:], b"}"])


def encode_numbers(numbers: Sequence[int]) -> Raw:
    runs = []
    for start in range(0, len(numbers), _ITEMS_AT_ONCE):
        runs.append(_encode(list(numbers[start : start + _ITEMS_AT_ONCE]))[1:-1])
    return Raw(joined([b"[", b",".join(runs), b"]"]))


def _decode_string(content: memoryview) -> str:
    whole = ""
    for text in _decode_pieces(content):
        is_wide = not (whole.isascii() and text.isascii())
        if is_wide and len(whole) + len(text) > MAX_WIDE_CHARS:
            raise TooLarge
        # CPython extends a local string in place, where a join would fill all of its pages in one call.
        whole += text
    return whole


def _decode_pieces(content: memoryview) -> Iterator[str]:
    while content:
        text, size = _decode_start(content)
        yield text
        content = content[size:]


def _decode_start(content: memoryview) -> tuple[str, int]:
    """About a piece of a string, and its size in bytes. A cut inside a character fails, and is moved."""
    for size in range(PIECE_BYTES, PIECE_BYTES + _LONGEST_ESCAPE):
        with suppress(DecodeError, UnicodeDecodeError):
            return _decode(b'"%b"' % bytes(content[:size])), size
    raise DecodeError("a string is malformed")


def _few(fields: dict[str, Raw]) -> dict[str, Raw]:
    if len(fields) > MAX_FIELDS:
        raise DecodeError(f"it has over {MAX_FIELDS:,} fields")
    return fields


def _runs(container: memoryview, brackets: bytes) -> Iterator[memoryview]:
    """A run of over PIECE_BYTES is a single member."""
    if container[:1] != brackets[:1] or container[-1:] != brackets[1:]:
        raise DecodeError(f"it is not enclosed in {brackets.decode()}")
    inside = _stripped(container[1:-1])
    if not inside:
        return
    start = 0
    for cut in [*_cuts(inside), len(inside)]:
        run = _stripped(inside[start:cut])
        if not run:
            raise DecodeError("it has a comma too many")
        yield run
        start = cut + 1


def _cuts(members: memoryview) -> Iterator[int]:
    """Of the commas between these members, the first and the last in each piece."""
    # Imported late, since most routers never see so large a body.
    import numpy

    depth = 0
    in_string = False
    in_escape = False
    for number, piece in enumerate(pieces(members)):
        # Escapes are blanked out, so that each quote that is left begins or ends a string.
        if in_escape:
            piece = b"_" + piece[1:]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        in_escape = piece.endswith(b"\\")
        if in_string and b'"' not in piece:
            continue
        places = numpy.flatnonzero(numpy.frombuffer(piece.translate(_IS_STRUCTURE), bool))
        if not places.size:
            continue
        marks = numpy.frombuffer(piece.translate(_AS_SQUARE), "uint8")[places]
        quoted = numpy.logical_xor.accumulate(marks == ord('"')) ^ in_string
        marks[quoted] = 0
        depths = depth + numpy.cumsum(marks == ord("[")) - numpy.cumsum(marks == ord("]"))
        if depths.min() < 0:
            raise DecodeError("it closes a bracket that is not open")
        commas = places[(marks == ord(",")) & (depths == 0)]
        if commas.size:
            yield number * PIECE_BYTES + int(commas[0])
        if commas.size > 1:
            yield number * PIECE_BYTES + int(commas[-1])
        depth = int(depths[-1])
        in_string = bool(quoted[-1])
    if depth or in_string:
        raise DecodeError("it ends early")


def _member(run: memoryview) -> tuple[str, memoryview]:
    name = _NAME.match(bytes(run[:PIECE_BYTES]))
    if name is None:
        raise DecodeError("a field's name is missing or too long")
    rest = _stripped(run[name.end() :])
    if bytes(rest[:1]) != b":" or len(rest) == 1:
        raise DecodeError("a field has no value")
    return _decode(name[0]), _stripped(rest[1:])


def _stripped(view: memoryview) -> memoryview:
    while view and view[0] in _SPACE:
        head = bytes(view[:PIECE_BYTES])
        view = view[len(head) - len(head.lstrip(_SPACE)) :]
    while view and view[-1] in _SPACE:
        tail = bytes(view[-PIECE_BYTES:])
        view = view[: len(view) - len(tail) + len(tail.rstrip(_SPACE))]
    return view
