"""What is said of a worker, by the config, by discovery or by an operator."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct


class Role(StrEnum):
    COLOCATED = "colocated"
    PREFILL = "prefill"
    DECODE = "decode"
    ANY = "any"


class KvEvents(Struct, forbid_unknown_fields=True, frozen=True):
    endpoint: str
    replay_endpoint: str | None = None


class Entry(Struct, forbid_unknown_fields=True, frozen=True):
    url: str
    role: Role = Role.COLOCATED
    kv_events: KvEvents | None = None
    node: str = ""  # by default, its URL's host
    zone: str = ""
    bootstrap_port: Annotated[int, Meta(gt=0, le=65535)] = 8998  # Mooncake's
    draining: bool = False
