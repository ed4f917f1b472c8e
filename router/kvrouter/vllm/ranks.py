"""How a data-parallel server wants its ranks named. No I/O.

Where a group spans nodes, vLLM's Python frontend counts from 0 on each, and its Rust frontend across all.
"""

import math
import re
from collections.abc import Sequence

REFUSAL = re.compile(rb"data.parallel.rank", re.IGNORECASE)


class Numbering:
    """Shared by a server's ranks."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks, self._local, self._changed_at = ranks, False, -math.inf

    def number(self, rank: int) -> int:
        return self.ranks.index(rank) if self._local else rank

    def refused(self, sent_at: float, now: float) -> bool:
        """Take the other, unless that was done since the request was sent. False if there is no other."""
        if sent_at > self._changed_at:
            self._local, self._changed_at = not self._local, now
        return self.ranks[0] != 0
