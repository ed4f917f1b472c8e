"""Virtual time. A simulator runs it as fast as it can; the emulator keeps it level with the wall clock."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count


@dataclass(slots=True)
class Timer:
    callback: Callable[[], object] | None

    def cancel(self) -> None:
        self.callback = None


class VirtualClock:
    """Callbacks run in order of time, and on a tie in the order they were set."""

    def __init__(self) -> None:
        self.now = 0.0
        # A cancelled timer stays until its time comes, which is one KV lease at most.
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = count()

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(callback)
        heappush(self._timers, (max(when, self.now), next(self._order), timer))
        return timer

    @property
    def next_due(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def run(self, until: float = math.inf) -> None:
        """Run every callback due by `until`, those set on the way included."""
        timers = self._timers
        while timers and timers[0][0] <= until:
            when, _, timer = heappop(timers)
            if timer.callback is not None:
                self.now = when
                timer.callback()
        if self.now < until < math.inf:
            self.now = until
