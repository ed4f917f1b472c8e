"""The gaps between an answer's tokens, as its client gets them."""

import time
from bisect import bisect_left

from msgspec import Struct

GAP_SECONDS = (0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5)


class Pace(Struct, gc=False):
    histogram: list[float]  # a count for each bucket, and last their sum
    target: float | None
    tokens: int = 0
    long_gaps: int = 0
    last_at: float = 0.0

    def count(self, tokens: int) -> None:
        if tokens:
            now = time.monotonic()
            if self.tokens:
                gap, histogram = now - self.last_at, self.histogram
                histogram[bisect_left(GAP_SECONDS, gap)] += 1
                histogram[-1] += gap
                if self.target and gap > self.target:
                    self.long_gaps += 1
            self.tokens += tokens
            self.last_at = now
