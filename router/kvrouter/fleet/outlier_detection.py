"""Outlier detection: slow start, cool-down and ejection, by how a worker's requests have fared. No I/O."""

import math

# In slow start a worker may hold this many requests, and one more for each that it answers.
SLOW_START_FIRST_LIMIT = 4
SLOW_START_LAST_LIMIT = 256
SLOW_START_SECONDS = 20.0  # at most
# One that turns a request away is passed over for this long.
COOL_DOWN_SECONDS = 1.0
# Requests in a row that failed on it, and were then served by another. So many eject it.
MAX_CONSECUTIVE_FAILURES = 3


class OutlierDetection:
    def __init__(self) -> None:
        self.ejected: str | None = None  # the cause, until it has generated a token again
        self.consecutive_failures = 0
        self.outputs = 0  # a count that moves while its answers do
        self._slow_start_limit = math.inf
        self._slow_start_ends: float | None = None
        self._cool_down_ends = -math.inf

    def begin_slow_start(self) -> None:
        """For a worker that joins a busy fleet."""
        self._slow_start_limit = SLOW_START_FIRST_LIMIT

    def count_answer(self) -> None:
        if self._slow_start_limit < SLOW_START_LAST_LIMIT:
            self._slow_start_limit += 1
        else:
            self._slow_start_limit = math.inf

    def count_running(self, running: int) -> None:
        """By the worker's report. An answer that is not streamed would show only at its end."""
        self._slow_start_limit = max(self._slow_start_limit, 2 * running)

    def cool_down(self, now: float) -> None:
        self._cool_down_ends = now + COOL_DOWN_SECONDS

    def advance(self, now: float) -> None:
        if self._slow_start_ends is None:
            self._slow_start_ends = now + SLOW_START_SECONDS
        elif now > self._slow_start_ends:
            self._slow_start_limit = math.inf

    def is_recovering(self, now: float) -> bool:
        """Whether it is in slow start or in a cool-down."""
        return self._slow_start_limit < math.inf or self.is_cooling_down(now)

    def is_cooling_down(self, now: float) -> bool:
        return now < self._cool_down_ends

    def is_at_slow_start_limit(self, in_flight: int) -> bool:
        return in_flight >= self._slow_start_limit
