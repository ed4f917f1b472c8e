"""vLLM's KV events, decoded from either encoding: arrays up to 0.23, maps from 0.24."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import compress, repeat
from operator import and_
from typing import Any

import msgspec

from kvrouter.blocks import pack


@dataclass(frozen=True)
class EventSource:
    endpoint: str
    replay_endpoint: str | None = None


class Medium(IntEnum):
    GPU = 0
    CPU = 1
    STORAGE = 2


class Stored(msgspec.Struct, gc=False):
    hashes: Sequence[int]
    parent: int | None
    tokens: bytes
    block_size: int
    medium: Medium = Medium.GPU
    adapter: str = ""
    salt: str = ""
    # The first block that depends on more than its tokens (media, embeddings), if any does.
    opaque_from: int | None = None
    group: int | None = None
    full_attention: bool = True
    # If this is a piece of a larger event: that one's length, and its last hash if it began at the root.
    whole_blocks: int = 0
    chain_end: int | None = None


class Removed(msgspec.Struct, gc=False):
    hashes: Sequence[int]
    medium: Medium = Medium.GPU
    group: int | None = None


class Cleared:
    pass


class Unreadable:
    """An event of an unknown type or shape."""


Event = Stored | Removed | Cleared | Unreadable


class Batch(msgspec.Struct):
    seq: int
    timestamp: float
    events: Sequence[Event]


ARRAY_FIELDS = {
    "BlockStored": (
        "type",
        "block_hashes",
        "parent_block_hash",
        "token_ids",
        "block_size",
        "lora_id",
        "medium",
        "lora_name",
        "extra_keys",
        "group_idx",
        "kv_cache_spec_kind",
    ),
    "BlockRemoved": ("type", "block_hashes", "medium", "group_idx"),
}
_MEDIA = dict(Medium.__members__)
# Python keeps an int of 60 bits in 32 bytes, and a longer one in 48.
_LABEL_MASK = (1 << 60) - 1
MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
_unpack = msgspec.msgpack.Decoder().decode


def decode_batch(seq: int, payload: bytes | memoryview) -> Batch:
    """Never raises: what cannot be read becomes `Unreadable`, and the rest of the batch still counts."""
    try:
        timestamp, events, *_ = _unpack(payload)
        return Batch(seq, float(timestamp), [decode_event(event) for event in events])
    except (msgspec.DecodeError, RecursionError, *MALFORMED):
        return Batch(seq, 0.0, [Unreadable()])


def decode_event(event: Any) -> Event:
    try:
        if isinstance(event, list):
            event = dict(zip(ARRAY_FIELDS.get(event[0], ("type",)), event, strict=False))
        match event["type"]:
            case "BlockStored":
                return _stored(event)
            case "BlockRemoved":
                return Removed(labels(event["block_hashes"]), _medium(event), _group(event))
            case "AllBlocksCleared":
                return Cleared()
    except MALFORMED:
        pass
    return Unreadable()


def _stored(event: dict[str, Any]) -> Stored:
    get = event.get
    parent, kind, lora_name = get("parent_block_hash"), get("kv_cache_spec_kind"), get("lora_name")
    stored = Stored(
        labels(event["block_hashes"]),
        parent & _LABEL_MASK if type(parent) is int else None if parent is None else labels([parent])[0],
        pack(get("token_ids") or ()),
        int(get("block_size") or 0),
        _medium(event),
        group=_group(event),
        full_attention=kind is None or kind.endswith(("full_attention", "mla_attention")),
    )
    if lora_name or get("lora_id"):
        # An adapter known only by number matches no request, but must not pass for the base model.
        stored.adapter = str(lora_name or f"\0{get('lora_id')}")
    if any(extra_keys := get("extra_keys") or ()):
        for position, extras in compress(enumerate(extra_keys), extra_keys):
            # The list is untagged: the LoRA name comes first, and the only other string is the salt.
            for extra in extras[1 if lora_name else 0 :]:
                if isinstance(extra, str):
                    stored.salt = extra
                elif stored.opaque_from is None:
                    stored.opaque_from = position
    return stored


def labels(hashes: list[Any]) -> list[int]:
    """The engine's hashes are ints or bytes."""
    if type(hashes) is not list:
        raise TypeError
    try:
        return list(map(and_, hashes, repeat(_LABEL_MASK)))
    except TypeError:
        return [(h if type(h) is int else int.from_bytes(h[-8:], "big")) & _LABEL_MASK for h in hashes]


def _medium(event: dict[str, Any]) -> Medium:
    return _MEDIA.get((event.get("medium") or "GPU").upper(), Medium.STORAGE)


def _group(event: dict[str, Any]) -> int | None:
    group = event.get("group_idx")
    return None if group is None else int(group)
