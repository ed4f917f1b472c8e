"""Finds the step costs that best explain timed probes. No I/O."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from kvrouter_loadtest.engine import StepCosts

# Tokens in a step at which computing the linear layers takes as long as reading their weights.
_KNEES = [2 ** (power / 2) for power in range(21)]
# Sending and parsing a token id takes about a microsecond. Far more than that is the engine's time, or noise.
MAX_REQUEST_SECONDS_PER_TOKEN = 10e-6
# The arguments of `StepCosts.step`.
Step = tuple[int, float, int, int]


@dataclass(frozen=True, slots=True)
class Prefill:
    """The time to the first token of a lone request."""

    tokens: int
    cached: int
    seconds: float

    def steps(self, budget: int) -> list[Step]:
        end = self.cached + self.tokens
        chunks = [(start, min(budget, end - start)) for start in range(self.cached, end, budget)]
        return [(size, size * (start + size / 2), 0, 1) for start, size in chunks]

    def describe(self) -> str:
        if self.cached:
            return f"Prefill of {self.tokens:,} after {self.cached:,} cached"
        return f"Prefill of {self.tokens:,}"


@dataclass(frozen=True, slots=True)
class Decode:
    """The time of one step."""

    batch: int
    context: int
    seconds: float

    def steps(self, budget: int) -> list[Step]:
        return [(self.batch, 0.0, self.batch * self.context, self.batch)]

    def describe(self) -> str:
        return f"Decode step, {self.batch} x {self.context:,}"


Probe = Prefill | Decode


@dataclass(frozen=True, slots=True)
class Fit:
    costs: StepCosts
    budget: int
    # What a request spends outside the engine's steps: the network, HTTP and vLLM's front end.
    request_seconds: float
    request_seconds_per_token: float

    def predict(self, probe: Probe) -> float:
        seconds = sum(self.costs.step(*step) for step in probe.steps(self.budget))
        if isinstance(probe, Prefill):
            seconds += self.request_seconds + self.request_seconds_per_token * (probe.cached + probe.tokens)
        return seconds

    def error(self, probe: Probe) -> float:
        return self.predict(probe) / probe.seconds - 1


def fit(probes: list[Probe], budget: int) -> Fit:
    """Least squares of the relative errors, with no cost below zero. For a given knee that is linear."""
    fits = [_fit_with(knee, probes, budget) for knee in _KNEES]
    return min(fits, key=lambda each: sum(each.error(probe) ** 2 for probe in probes))


def _fit_with(knee: float, probes: list[Probe], budget: int) -> Fit:
    def build(weights: NDArray[np.float64]) -> Fit:
        step, linear, token, pair, context, sequence, *outside = map(float, weights)
        return Fit(StepCosts(step, linear * knee, linear, token, pair, context, sequence), budget, *outside)

    units = [build(weights) for weights in np.eye(8)]
    rows = np.array([[unit.error(probe) + 1 for unit in units] for probe in probes])
    weights = _nonnegative(rows)
    if weights[-1] > MAX_REQUEST_SECONDS_PER_TOKEN:
        weights = np.append(_nonnegative(rows[:, :-1]), 0)
    return build(weights)


def _nonnegative(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """The weights that bring every row nearest to 1. With so few columns, each subset can be tried."""
    scale = rows.max(axis=0).clip(min=1e-30)
    rows = rows / scale
    columns = rows.shape[1]
    candidates = []
    for size in range(1, columns + 1):
        for subset in map(list, combinations(range(columns), size)):
            weights = np.zeros(columns)
            weights[subset] = np.linalg.lstsq(rows[:, subset], np.ones(len(rows)), rcond=None)[0]
            if weights.min() >= 0:
                candidates.append(weights)
    best = min(candidates, key=lambda weights: float(np.square(rows @ weights - 1).sum()))
    return np.asarray(best / scale, dtype=np.float64)
