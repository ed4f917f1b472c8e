"""The gaps between an answer's tokens, as its client gets them."""

import math
import time
from bisect import bisect_left

GAP_SECONDS = (0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5)


class Pace:
    __slots__ = ("_histogram", "_target", "last_at", "long_gaps", "tokens")

    def __init__(self, histogram: list[float], target: float | None) -> None:
        """`histogram` has a count for each bucket, and last their sum."""
        self._histogram, self._target = histogram, target or math.inf
        self.tokens = self.long_gaps = 0
        self.last_at = 0.0

    def count(self, tokens: int) -> None:
        now = time.monotonic()
        if self.tokens and tokens:
            gap, histogram = now - self.last_at, self._histogram
            histogram[bisect_left(GAP_SECONDS, gap)] += 1
            histogram[-1] += gap
            self.long_gaps += gap > self._target
        if tokens:
            self.tokens += tokens
            self.last_at = now
