"""How a data-parallel server wants its ranks named. No I/O.

Where a group spans nodes, vLLM's Python frontend counts from 0 on each, and its Rust frontend across all.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

RANK_HEADER = b"x-data-parallel-rank"
_REFUSAL = re.compile(rb"data.parallel.rank", re.IGNORECASE)


def is_rank_refusal(error_body: bytes) -> bool:
    return _REFUSAL.search(error_body) is not None


class Numbering:
    """Shared by a server's ranks."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks
        self._local = False
        self._switched_at = -math.inf

    @property
    def is_ambiguous(self) -> bool:
        """Whether the two numberings differ."""
        return self.ranks[0] != 0

    def number(self, rank: int) -> int:
        if self._local:
            return self.ranks.index(rank)
        return rank

    def switch(self, sent_at: float, now: float) -> None:
        """After a refusal, take the other, unless that was done since the refused request was sent."""
        if sent_at > self._switched_at:
            self._local = not self._local
            self._switched_at = now


@dataclass(slots=True)
class DataParallel:
    """One engine's place in its server."""

    rank: int
    numbering: Numbering | None  # None unless the server has several ranks

    @property
    def local_rank(self) -> int:
        return self.numbering.ranks.index(self.rank) if self.numbering else 0

    @property
    def header(self) -> bytes:
        """The line that sends a request to this rank."""
        if self.numbering is None:
            return b""
        return b"%b: %d\r\n" % (RANK_HEADER, self.numbering.number(self.rank))
