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


def check_nesting(data: bytes) -> None:
    """For a client's body, which costs far more than its size if it is deep or very branched.

    Raises BodyError.
    """
    if len(data) > MAX_MARKS and len(data.translate(None, _NOT_MARKS)) > MAX_MARKS:
        raise BodyError(f"it has over {MAX_MARKS:,} brackets, commas and colons")
    if _count(data, b"[") + _count(data, b"{") <= MAX_DEPTH:
        return
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Dropping two quotes side by side leaves every bracket on its side of a string.
    marks = data.translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"')[::2])
    if max(accumulate(array("b", outside_strings)), default=0) > MAX_DEPTH:
        raise BodyError(f"it is nested over {MAX_DEPTH} deep")


def _count(data: bytes, mark: bytes) -> int:
    return len(data) - len(data.replace(mark, b""))  # bytes.count() would add 4% to an 8k-token turn
