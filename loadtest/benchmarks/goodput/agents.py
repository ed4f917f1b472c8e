"""Coding agents at a set rate: an hour of overload, and a worker that is replaced."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean, mode
from typing import Any

from benchmarks.goodput.cases import AGENT_RIVALS, FLEET, SHARING, SLOS, TIER, TIERED
from benchmarks.goodput.workloads import TUNING_SHARE, workload
from kvrouter import Policy
from kvrouter_loadtest.reports.measures import Outcome, Spread, summarize
from kvrouter_loadtest.simulator import Fleet, Simulation
from kvrouter_loadtest.simulator.disturbances import Drain, Join, Leave
from kvrouter_loadtest.simulator.search import repeated
from kvrouter_loadtest.workloads.conversation import ConversationSummary
from kvrouter_loadtest.workloads.workload import Workload
from kvrouter_policies.goodput import Goodput

SLO = SLOS["A"]
# Times the best rival's limit.
OVERLOAD = 1.5
OVERLOAD_SECONDS = 3600.0
# Times kvrouter's own limit.
REPLACEMENT_LOAD = 0.8
WARM_UP_SECONDS = 450.0
JUDGED_SECONDS = 120.0
# Two minutes hold few turns, so a worker is replaced at so many places in the trace.
REPLACEMENTS = 4


@dataclass(frozen=True)
class Overload:
    """The first three are over the turns that were served within the hour."""

    attainment: float
    hit_rate: float
    turns_per_second: float
    never_began: float  # of all conversations
    broken_off: float  # of those that began
    first_wait: Spread  # of those that began, until their first token
    seconds: Spread  # of those that ended


def agent_episodes(traces: Path, results: Mapping[str, Any], seeds: int) -> dict[str, Callable[[], object]]:
    """Their rates follow from the limits that `results` has."""
    episodes: dict[str, Callable[[], object]] = {}
    for case, caches, fleet in (
        ("coding agents, A", "GPU only", FLEET),
        (f"coding agents, A, {TIER}", TIER, TIERED),
    ):
        rival = results.get(f"{case}: rival")
        own = results.get(f"{case}: ours")
        if not (rival and own):
            continue
        rival_rate = mean(score["rate"] for score in rival)
        own_rate = mean(score["rate"] for score in own)
        best = mode(score["contender"] for score in rival)
        runs: dict[str, tuple[Callable[[], Policy], Fleet]] = {
            "goodput": (Goodput, fleet),
            best.replace(",", ""): (AGENT_RIVALS[best], fleet),
        }
        spare = fleet.workers + 1
        replaced = {"no copies": replace(fleet, workers=spare)}
        if fleet is TIERED:
            runs["goodput sharing"] = (Goodput, SHARING)
            replaced["sharing"] = replace(SHARING, workers=spare)
        else:
            replaced["role any"] = replace(fleet, workers=0, any=spare)
        for seed in range(1, seeds + 1):
            for name, (policy, its_fleet) in runs.items():
                key = f"agents overloaded: {caches}; {name}, {seed}"
                episodes[key] = partial(overload, traces, policy, its_fleet, rival_rate, seed)
            for name, with_spare in replaced.items():
                key = f"agents' worker replaced: {caches}; {name}, {seed}"
                episodes[key] = partial(replacement, traces, with_spare, own_rate, seed)
    return episodes


def overload(
    traces: Path, policy: Callable[[], Policy], fleet: Fleet, rival_rate: float, seed: int
) -> Overload:
    """Conversations begin for an hour, on a fleet that starts empty. Then they run to their ends."""
    played = stretch(traces, OVERLOAD * rival_rate, seed, 0.0, OVERLOAD_SECONDS)
    conversations = Simulation(played, fleet, policy(), SLO, seed).run().conversations
    served = [turn for each in conversations for turn in each.turns if turn.served]
    in_the_hour = [turn for turn in served if turn.token_times[-1] <= OVERLOAD_SECONDS]
    turns = summarize(in_the_hour, SLO, OVERLOAD_SECONDS)
    summary = ConversationSummary.of(conversations)
    return Overload(
        turns.attainment,
        turns.hit_rate,
        turns.requests_per_second,
        summary.never_began / summary.offered,
        summary.broken_off / (summary.offered - summary.never_began),
        Spread.of([each.turns[0].ttft for each in conversations if each.turns[0].served]),
        summary.seconds,
    )


def replacement(traces: Path, fleet: Fleet, own_rate: float, seed: int) -> tuple[float, float]:
    """Attainment in the next two minutes with no change, and with a worker drained and a cold one added.

    The fleet's last worker is the spare.
    """
    unchanged = []
    replaced = []
    for number in range(REPLACEMENTS):
        place = number / REPLACEMENTS
        played = stretch(traces, REPLACEMENT_LOAD * own_rate, seed, place, WARM_UP_SECONDS + JUDGED_SECONDS)
        unchanged += _judged(played, fleet, seed, drained=None)
        replaced += _judged(played, fleet, seed, drained=number)
    return summarize(unchanged, SLO).attainment, summarize(replaced, SLO).attainment


def _judged(played: Workload, fleet: Fleet, seed: int, drained: int | None) -> list[Outcome]:
    simulation = Simulation(played, fleet, Goodput(), SLO, seed)
    spare = len(fleet.roles) - 1
    if drained is None:
        Leave(spare, 0.0).arrange(simulation)
    else:
        Drain(drained, WARM_UP_SECONDS).arrange(simulation)
        Join(spare, WARM_UP_SECONDS).arrange(simulation)
    outcomes = simulation.run().outcomes
    return [each for each in outcomes if 0 <= each.arrival - WARM_UP_SECONDS < JUDGED_SECONDS]


def stretch(traces: Path, rate: float, seed: int, place: float, seconds: float) -> Workload:
    """So many seconds of starts, from this share of the way through the judged part of the trace."""
    trace = workload("coding agents", traces, rate, seed)
    period = trace.requests / trace.rate
    since = period * (TUNING_SHARE + place * (1 - TUNING_SHARE))
    sessions = repeated(trace, period, since, since + seconds)
    return replace(trace, sessions=tuple(replace(each, start=each.start - since) for each in sessions))
