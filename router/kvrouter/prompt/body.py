"""A request's JSON body, split into top-level fields whose values keep their bytes."""

from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

_split = msgspec.json.Decoder(dict[str, Raw]).decode
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode

REMOVE: Any = object()


class BodyError(ValueError):
    """The body is not a JSON object."""


class Body:
    """Fields are decoded on demand. A repeated key has its last value, as in vLLM."""

    __slots__ = ("data", "fields")

    def __init__(self, data: bytes) -> None:
        self.data = data
        try:
            self.fields = _split(data.removeprefix(BOM_UTF8))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BodyError(str(error)) from None

    def get(self, name: str, default: Any = None) -> Any:
        """The field's value, or `default` if it is absent, null or undecodable: the engine validates."""
        raw = self.fields.get(name)
        if raw is None:
            return default
        try:
            value = _decode(raw)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return default
        return default if value is None else value

    def edited(self, changes: Mapping[str, object]) -> bytes:
        """The body with fields set, or dropped by REMOVE. Every other value keeps its bytes and its place."""
        merged = {**self.fields, **changes}
        return _encode({name: value for name, value in merged.items() if value is not REMOVE})
