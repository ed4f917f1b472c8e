"""Puts the client's true cache hit into a usage, after slices or a split have made the worker's mislead."""

import re
from typing import NamedTuple

from msgspec import Raw


class HitKeys(NamedTuple):
    """What an API calls the prompt's tokens."""

    read: tuple[str, ...]  # from the cache
    written: str  # to the cache
    neither: str = ""  # in an API whose count of the prompt leaves the other two out


def with_hit(data: bytes, usage: Raw, keys: HitKeys, cached_tokens: int) -> bytes:
    """`usage` is a part of `data`. Every other byte stays as it is."""
    before, old, after = data.rpartition(bytes(usage))
    claimed = _number(old, keys.read[0])
    if not before or claimed is None:
        return data
    new = old
    for key in keys.read:
        new = _with_number(new, key, cached_tokens)
    # The request itself computed the rest of what the worker found, and so wrote it to the cache.
    surplus = claimed - cached_tokens
    for key in filter(None, (keys.written, keys.neither)):
        if (tokens := _number(old, key)) is not None:
            moved = max(surplus, -tokens)
            new = _with_number(new, key, tokens + moved)
            surplus -= moved
    return before + new + after


def _pattern(key: str) -> re.Pattern[bytes]:
    return re.compile(rb'("%b"\s*:\s*\[?)(\d{1,18})' % key.encode())


def _number(usage: bytes, key: str) -> int | None:
    found = _pattern(key).search(usage)
    return int(found[2]) if found else None


def _with_number(usage: bytes, key: str, number: int) -> bytes:
    return _pattern(key).sub(rb"\g<1>%d" % number, usage)
