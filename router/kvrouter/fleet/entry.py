"""What is said of a worker, by the config, by discovery or by an operator."""

import re
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from kvrouter.vllm.connectors import MOONCAKE_BOOTSTRAP_PORT


class Role(StrEnum):
    COLOCATED = "colocated"
    PREFILL = "prefill"
    DECODE = "decode"
    ANY = "any"


class KvEvents(Struct, forbid_unknown_fields=True, frozen=True):
    endpoint: str
    replay_endpoint: str | None = None

    def __post_init__(self) -> None:
        for endpoint in filter(None, (self.endpoint, self.replay_endpoint)):
            if not re.fullmatch(r"tcp://\S+:\d+|ipc://.+", endpoint):
                raise ValueError("this is not an event endpoint; write it like tcp://host:5557")


class Entry(Struct, forbid_unknown_fields=True, frozen=True):
    url: str
    role: Role = Role.COLOCATED
    kv_events: KvEvents | None = None
    node: str = ""  # by default, its URL's host
    zone: str = ""
    bootstrap_port: Annotated[int, Meta(gt=0, le=65535)] = MOONCAKE_BOOTSTRAP_PORT
    p2p_port: Annotated[int, Meta(ge=0, le=65535)] = 0  # on which it shares its CPU tier, if it does
    draining: bool = False
    labels: dict[str, str] = {}  # for policies
