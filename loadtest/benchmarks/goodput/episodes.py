"""Runs at a set rate: an overload and its end, low load, and transfers between nodes."""

from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.goodput.cases import ENGINE, FLEET, SLOS
from benchmarks.goodput.workloads import TUNING_SHARE, workload
from kvrouter_loadtest.reports.measures import Spread, summarize
from kvrouter_loadtest.simulator import Fleet, simulate
from kvrouter_loadtest.simulator.baselines import policy_named
from kvrouter_loadtest.simulator.search import Goal, repeated, trial

OVERLOAD_MINUTES = 20
CALM_MINUTES = 3
# Times the rate that the best rival can hold.
OVERLOAD = 2.0
CALM = 0.8
LOW_LOAD = 0.25
TWO_NODES_RATE = 12.0


@dataclass(frozen=True)
class Minute:
    attainment: float
    median_ttft: float | None


def overload(traces: Path, policy: str, rival_rate: float, seed: int) -> list[Minute]:
    """The conversation trace, over and over. Requests count in the minute of their arrival."""
    trace = workload("conversation", traces, OVERLOAD * rival_rate, seed)
    end = 60 * OVERLOAD_MINUTES
    slowing = OVERLOAD / CALM
    sessions = repeated(trace, trace.requests / trace.rate, 0, end + 60 * CALM_MINUTES / slowing)
    played = tuple(replace(s, start=min(s.start, end) + max(s.start - end, 0) * slowing) for s in sessions)
    outcomes = simulate(
        replace(trace, sessions=played), FLEET, policy_named(policy), SLOS["A"], seed
    ).outcomes
    minutes = range(OVERLOAD_MINUTES + CALM_MINUTES)
    summaries = (
        summarize([o for o in outcomes if o.arrival // 60 == minute], SLOS["A"]) for minute in minutes
    )
    return [Minute(summary.attainment, summary.ttft.p50) for summary in summaries]


def low_load_ttft(traces: Path, policy: str, rival_rate: float, seed: int) -> float:
    """The mean, on the conversation trace."""
    return _ttft(traces, LOW_LOAD * rival_rate, seed, FLEET, policy).mean


def two_nodes_ttft(traces: Path, labelled: bool, seed: int) -> tuple[float, float]:
    """The mean and the p90. Each node has four prefillers and four decoders, and every request is split."""
    fleet = Fleet(ENGINE, prefill=8, decode=8, always_split=True, gbps=100, spread=True, labelled=labelled)
    ttft = _ttft(traces, TWO_NODES_RATE, seed, fleet, "goodput")
    return ttft.mean, ttft.p90


def _ttft(traces: Path, rate: float, seed: int, fleet: Fleet, policy: str) -> Spread:
    trace = workload("conversation", traces, rate, seed)
    goal = Goal(SLOS["A"], attainment=0)
    result = trial(trace, fleet, policy_named(policy), goal, TUNING_SHARE)
    assert result
    return summarize(result.outcomes, goal.slo).ttft
