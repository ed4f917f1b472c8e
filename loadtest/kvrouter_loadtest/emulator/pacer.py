"""Keeps a virtual clock level with the wall clock."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kvrouter_loadtest.engine import VirtualClock

# The event loop's timers are no finer.
_MIN_SLEEP_SECONDS = 0.001


class Pacer:
    """A busy host delivers tokens late but does not slow the engines: they catch up."""

    def __init__(self, speed: float) -> None:
        self.clock = VirtualClock()
        self.speed = speed
        self._started = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def now(self) -> Iterator[None]:
        """Whatever changes an engine from outside must do so within this."""
        self.clock.run((time.monotonic() - self._started) * self.speed)
        try:
            yield
        finally:
            self.clock.run(self.clock.now)
            self.stop()
            if self.clock.next_due < math.inf:
                delay = self._started + self.clock.next_due / self.speed - time.monotonic()
                self._timer = asyncio.get_running_loop().call_later(
                    max(delay, _MIN_SLEEP_SECONDS), self._tick
                )

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        with self.now():
            pass
