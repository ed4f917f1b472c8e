"""A JSON body, split into top-level fields whose values keep their bytes."""

from array import array
from codecs import BOM_UTF8
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw

from kvrouter.protocols.errors import BodyError

_split = msgspec.json.Decoder(dict[str, Raw]).decode
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode

REMOVE: Any = object()
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

MAX_DEPTH = 128
MAX_MARKS = 1 << 22
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_MARKS = bytes(set(range(256)) - set(b"[]{},:"))
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))
_TRUE = ("1", "on", "t", "true", "y", "yes")
_FALSE = ("0", "off", "f", "false", "n", "no")


class Body:
    """Fields are decoded on demand. A repeated key has its last value, as in vLLM."""

    __slots__ = ("data", "fields", "json")

    def __init__(self, data: bytes) -> None:
        """Raises BodyError."""
        self.data = data
        self.json = data.removeprefix(BOM_UTF8)
        try:
            self.fields = _split(self.json)
        except UNREADABLE as error:
            raise BodyError(str(error)) from None

    def get(self, name: str, default: Any = None) -> Any:
        """The field's value, or `default` if it is absent, null or undecodable: the engine validates."""
        raw = self.fields.get(name)
        if raw is None:
            return default
        try:
            value = _decode(raw)
        except UNREADABLE:
            return default
        return default if value is None else value

    def edited(self, changes: Mapping[str, object]) -> bytes:
        """The body with fields set, or dropped by REMOVE. Every other value keeps its bytes and its place."""
        merged = {**self.fields, **changes}
        for name, value in changes.items():
            if value is REMOVE:
                del merged[name]
        return _encode(merged)


def as_flag(value: object) -> bool | None:
    """As vLLM coerces it, which takes "yes" and 1 for true. None if it is neither true nor false."""
    if isinstance(value, str):
        word = value.lower()
        if word in _TRUE or word in _FALSE:
            return word in _TRUE
    elif value in (True, False):  # 1 and 0 equal these
        return bool(value)
    return None


class Brackets:
    """Follows the nesting of JSON that comes in pieces, without parsing it."""

    def __init__(self) -> None:
        self.in_string = False
        self._open_escape = b""

    def feed(self, piece: bytes) -> "array[int]":
        """For each bracket outside a string: 1 if it opens, and -1 if it closes."""
        piece = self._open_escape + piece
        self._open_escape = b""
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            if piece.endswith(b"\\"):
                self._open_escape = b"\\"
        # Dropping two quotes side by side leaves every bracket on its side of a string.
        marks = piece.translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
        parts = marks.split(b'"')
        first_outside = int(self.in_string)
        if marks.count(b'"') % 2:
            self.in_string = not self.in_string
        return array("b", b"".join(parts[first_outside::2]))


def check_nesting(data: bytes) -> None:
    """For a client's body, which costs far more than its size if it is deep or very branched.

    Raises BodyError.
    """
    if len(data) > MAX_MARKS and len(data.translate(None, _NOT_MARKS)) > MAX_MARKS:
        raise BodyError(f"it has over {MAX_MARKS:,} brackets, commas and colons")
    if _count(data, b"[") + _count(data, b"{") <= MAX_DEPTH:
        return
    if max(accumulate(Brackets().feed(data)), default=0) > MAX_DEPTH:
        raise BodyError(f"it is nested over {MAX_DEPTH} deep")


def _count(data: bytes, mark: bytes) -> int:
    # bytes.count() would add 3% to the benchmark's 8k-token follow-up turn.
    return len(data) - len(data.replace(mark, b""))
