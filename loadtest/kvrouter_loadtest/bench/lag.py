"""Tells when this process is too busy to keep time, so that its own delay is not taken for a server's."""

import asyncio
import time
from dataclasses import dataclass

import numpy as np

_TICK_SECONDS = 0.02
# Above these, the delay shows in the gaps between tokens.
_MAX_LAG_SECONDS = 0.025
_MAX_CPU_SHARE = 0.8


@dataclass(frozen=True, slots=True)
class Strain:
    # How long a due callback had to wait, at the 99th percentile.
    loop_lag_p99: float
    # Of one core.
    cpu_share: float

    @property
    def excessive(self) -> bool:
        return self.loop_lag_p99 > _MAX_LAG_SECONDS or self.cpu_share > _MAX_CPU_SHARE

    def __str__(self) -> str:
        return (
            f"its event loop ran {self.loop_lag_p99 * 1000:,.0f} ms late at p99, "
            f"and it used {self.cpu_share:.0%} of a core"
        )


class LagWatch:
    """Samples the running event loop until it is stopped, and keeps one number for each 20 ms."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._cpu_before = time.process_time()
        self._lags: list[float] = []
        self._tick()

    def stop(self) -> Strain:
        self._timer.cancel()
        self._sample()
        # One burst of work in a run of a few milliseconds is no strain.
        seconds = max(time.monotonic() - self._started, 1)
        cpu_seconds = time.process_time() - self._cpu_before
        return Strain(float(np.percentile(self._lags, 99)), cpu_seconds / seconds)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._sample(), self._tick)

    def _sample(self) -> float:
        """Returns the time to the next sample. A stall counts once for each sample that it held up."""
        elapsed = time.monotonic() - self._started
        while (lag := elapsed - len(self._lags) * _TICK_SECONDS) >= 0:
            self._lags.append(lag)
        # The loop rounds to milliseconds, and a timer that came early would spin.
        return 0.001 - lag
