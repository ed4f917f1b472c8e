"""How far KV has to travel between two workers, and which pairs cannot exchange it at all. No I/O."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

# Of an 8B model. With the bandwidths it is only where learning starts.
PRIOR_BYTES_PER_TOKEN = 128 << 10
# Of a link's nominal rate, what is left for KV.
LINK_EFFICIENCY = 0.8
MIN_BAR_SECONDS = 5.0
MAX_BAR_SECONDS = 300.0


class Reach(IntEnum):
    NODE = 0
    ZONE = 1
    BEYOND = 2


class Bandwidths(NamedTuple):
    """In Gbps, by reach."""

    node: float = 3600.0
    zone: float = 400.0
    beyond: float = 25.0

    def seconds_per_token(self) -> list[float]:
        return [8 * PRIOR_BYTES_PER_TOKEN / (gbps * 1e9 * LINK_EFFICIENCY) for gbps in self]


@dataclass(frozen=True, slots=True)
class Place:
    node: str = ""
    zone: str = ""

    def reach(self, other: "Place") -> Reach:
        if self.node == other.node:
            return Reach.NODE
        if self.zone and other.zone and self.zone != other.zone:
            return Reach.BEYOND
        return Reach.ZONE


class BarredSources:
    """Prefillers from which one decoder failed to read. Each further failure bars one twice as long."""

    def __init__(self) -> None:
        self._bars: dict[Hashable, tuple[float, float]] = {}  # until when, and for how long

    def __bool__(self) -> bool:
        return bool(self._bars)

    def bar(self, source: Hashable, now: float) -> None:
        until, seconds = self._bars.get(source, (now, MIN_BAR_SECONDS / 2))
        if until <= now:
            seconds = min(2 * seconds, MAX_BAR_SECONDS)
            self._bars[source] = now + seconds, seconds

    def lift(self, source: Hashable) -> None:
        self._bars.pop(source, None)

    def barred(self, now: float) -> list[Hashable]:
        return [source for source, (until, _) in self._bars.items() if now < until]
