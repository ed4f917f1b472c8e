"""How bursty arrivals are, against a Poisson process. Times are sorted seconds from the first arrival."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

WINDOW_SECONDS = (1, 10, 60, 600)
# Fewer say nothing about a variance.
MIN_WINDOWS = 10

Times = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Window:
    seconds: int
    # The variance of the requests in a window, over their mean: 1 for a Poisson process.
    dispersion: float
    peak_requests_per_second: float
    poisson_peak_requests_per_second: float


@dataclass(frozen=True, slots=True)
class Burstiness:
    # The standard deviation of the gaps between requests, over their mean: 1 for a Poisson process.
    gap_cv: float
    windows: list[Window]


def burstiness(times: Times) -> Burstiness:
    poisson = poisson_like(times)
    windows = []
    for seconds in WINDOW_SECONDS:
        whole = int(times[-1] // seconds)
        if whole < MIN_WINDOWS:
            continue
        counts = _counts(times, seconds)
        # The last window is only partly covered.
        mean = counts[:-1].sum() / whole
        mean_square = (counts[:-1] ** 2).sum() / whole
        peak = float(counts.max() / seconds)
        poisson_peak = float(_counts(poisson, seconds).max() / seconds)
        windows.append(Window(seconds, float(mean_square / mean - mean), peak, poisson_peak))
    gaps = np.diff(times)
    if len(gaps) < 2 or not times[-1]:
        return Burstiness(math.nan, windows)
    return Burstiness(float(gaps.std() / gaps.mean()), windows)


def poisson_like(times: Times) -> Times:
    """A seeded draw of as many Poisson arrivals in as long a time."""
    return np.sort(np.random.default_rng(0).uniform(0, times[-1], len(times)))


def _counts(times: Times, seconds: int) -> NDArray[np.intp]:
    """Of the windows that have any requests: a stray timestamp may leave billions with none."""
    return np.unique(times // seconds, return_counts=True)[1]
