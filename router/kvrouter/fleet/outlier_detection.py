"""How far a worker is trusted with traffic, by how its requests have fared. No I/O."""

import math

# A worker that joins a busy fleet may hold this many requests, and one more for each that it answers.
FIRST_WINDOW, LAST_WINDOW = 4, 256
# One that turns a request away is passed over for this long.
COOL_DOWN_SECONDS = 1.0
# Requests in a row that failed on it, and were then served by another.
MAX_CONSECUTIVE_FAILURES = 3


class OutlierDetection:
    def __init__(self) -> None:
        self.ejected: str | None = None  # the cause, until it has generated a token again
        self.consecutive_failures = 0
        self.outputs = 0  # a count that moves while its answers do
        self._window = math.inf
        self._cools_until = -math.inf

    def start_slowly(self) -> None:
        self._window = FIRST_WINDOW

    def answered(self) -> None:
        self._window = self._window + 1 if self._window < LAST_WINDOW else math.inf

    def cool_down(self, now: float) -> None:
        self._cools_until = now + COOL_DOWN_SECONDS

    def limited(self, now: float) -> bool:
        """Whether `spared` could be true, now or later."""
        return self._window < math.inf or now < self._cools_until

    def spared(self, in_flight: int, now: float) -> bool:
        """It should get a request only if no other worker can take it."""
        return in_flight >= self._window or now < self._cools_until
