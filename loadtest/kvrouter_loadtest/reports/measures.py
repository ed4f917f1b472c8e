"""The one definition of TTFT, ITL, TPOT and goodput, for live and simulated runs alike. Times are seconds."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of one request. Its latencies exist only if it was served."""

    # When it was due, not when it was sent: a client that falls behind must not hide the wait.
    arrival: float
    # When each piece of the answer came. A piece may hold several tokens.
    token_times: Sequence[float] = ()
    prompt_tokens: int = 0
    # None if the endpoint did not say.
    cached_tokens: int | None = 0
    output_tokens: int = 0
    # Why it failed or was refused.
    error: str | None = None
    # Of a live failure that is worth another try: the wait that the endpoint asked for, or 0.
    retry_after: float | None = None

    @property
    def served(self) -> bool:
        return self.error is None and len(self.token_times) > 0

    @property
    def ttft(self) -> float:
        return self.token_times[0] - self.arrival

    @property
    def itls(self) -> NDArray[np.float64]:
        """Every gap between two pieces."""
        return np.diff(np.asarray(self.token_times, dtype=float))

    @property
    def tpot(self) -> float:
        """The mean time of a token after the first; 0 if there is none."""
        return (self.token_times[-1] - self.token_times[0]) / max(self.output_tokens - 1, 1)

    @property
    def latency(self) -> float:
        return self.token_times[-1] - self.arrival


@dataclass(frozen=True, slots=True)
class Slo:
    ttft: float = math.inf
    tpot: float = math.inf
    ttft_per_token: float = 0.0  # of the prompt
    itl: float = math.inf  # for the 99th percentile of a request's own gaps

    def __str__(self) -> str:
        targets = []
        if self.ttft < math.inf:
            targets.append(f"TTFT {self.ttft * 1000:g} ms")
            if self.ttft_per_token:
                targets[0] += f" + {self.ttft_per_token * 1000:g} ms a prompt token"
        if self.tpot < math.inf:
            targets.append(f"TPOT {self.tpot * 1000:g} ms")
        if self.itl < math.inf:
            targets.append(f"p99 ITL {self.itl * 1000:g} ms")
        return ", ".join(targets)

    def met_by(self, outcome: Outcome) -> bool:
        return (
            outcome.served
            and outcome.ttft <= self.ttft + self.ttft_per_token * outcome.prompt_tokens
            and outcome.tpot <= self.tpot
            and self._gaps_hold(outcome)
        )

    def _gaps_hold(self, outcome: Outcome) -> bool:
        if self.itl == math.inf:
            return True
        gaps = outcome.itls
        return bool((gaps > self.itl).sum() <= len(gaps) // 100)


@dataclass(frozen=True, slots=True)
class Spread:
    """Nearest-rank percentiles. All are NaN if there are no values."""

    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float] | NDArray[np.float64]) -> "Spread":
        if not len(values):
            return cls(math.nan, math.nan, math.nan, math.nan)
        ordered = np.sort(values)
        ranks = [math.ceil(len(ordered) * percent / 100) for percent in (50, 90, 99)]
        return cls(float(ordered.mean()), *(float(ordered[rank - 1]) for rank in ranks))


@dataclass(frozen=True, slots=True)
class Summary:
    """Failed and refused requests count against attainment and goodput. All else is over served requests."""

    offered: int
    failed: int
    # The share of offered requests that met the SLO, and how many of them there were a second.
    attainment: float
    goodput: float
    requests_per_second: float
    output_tokens_per_second: float
    # The share of prompt tokens that came from a cache. NaN if the endpoint never said.
    hit_rate: float
    ttft: Spread
    itl: Spread
    tpot: Spread
    latency: Spread


def _hit_rate(served: Sequence[Outcome]) -> float:
    # Some endpoints leave the figure out only when it is 0.
    if served and all(outcome.cached_tokens is None for outcome in served):
        return math.nan
    cached_tokens = sum(outcome.cached_tokens or 0 for outcome in served)
    return cached_tokens / max(sum(outcome.prompt_tokens for outcome in served), 1)


def summarize(outcomes: Collection[Outcome], slo: Slo, duration: float | None = None) -> Summary:
    """Rates are per second of `duration`: by default, from the first arrival to the last token."""
    served = [outcome for outcome in outcomes if outcome.served]
    if duration is None:
        end = max((outcome.token_times[-1] for outcome in served), default=math.inf)
        duration = end - min((outcome.arrival for outcome in outcomes), default=0)
    good = sum(slo.met_by(outcome) for outcome in served)
    return Summary(
        offered=len(outcomes),
        failed=len(outcomes) - len(served),
        attainment=good / max(len(outcomes), 1),
        goodput=good / duration,
        requests_per_second=len(served) / duration,
        output_tokens_per_second=sum(outcome.output_tokens for outcome in served) / duration,
        hit_rate=_hit_rate(served),
        ttft=Spread.of([outcome.ttft for outcome in served]),
        itl=Spread.of(np.concatenate([[], *(outcome.itls for outcome in served)])),
        tpot=Spread.of([outcome.tpot for outcome in served if outcome.output_tokens > 1]),
        latency=Spread.of([outcome.latency for outcome in served]),
    )
