"""Finds one side's goodput."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.goodput.cases import SLOS, Case, Contender
from benchmarks.goodput.workloads import TRACES, TUNING_SHARE, workload
from kvrouter import Policy
from kvrouter.fleet.estimator import Estimator
from kvrouter.fleet.latency import PRIOR
from kvrouter_loadtest.reports.measures import Outcome, Slo, summarize
from kvrouter_loadtest.simulator import Client, Fleet, Result, Simulation
from kvrouter_loadtest.simulator.search import GRID, Goal, highest_rate, trial
from kvrouter_loadtest.workloads.conversation import ConversationSummary
from kvrouter_loadtest.workloads.workload import Workload


@dataclass(frozen=True)
class Score:
    """One seed's goodput, and what things were like at that rate."""

    contender: str
    rate: float
    median_ttft: float | None
    refused: float
    longest_tenth_in_slo: float
    slices_per_request: float
    # Of whole conversations, if the workload has any.
    median_seconds: float | None = None
    p99_seconds: float | None = None


def scores(traces: Path, case: Case, side_name: str, seeds: int, known: list[Score]) -> list[Score]:
    """One for each seed from 1, of which the first are `known`."""
    side = case.sides[side_name]
    found = list(known)
    goal = Goal(SLOS[case.slo], strict=side.strict)
    for seed in range(len(found) + 1, seeds + 1):
        contenders = list(side.contenders)
        guess = side.guess
        stride = 3
        if found:
            # The last seed's winner goes first, from its last rate.
            contenders.sort(key=lambda each: each.name != found[-1].contender)
            guess = found[-1].rate
            stride = 1
            if side.chosen_once:
                del contenders[1:]
        best = contenders[0]
        rate = 0.0
        result = None
        for contender in contenders:
            attempt = partial(_attempt, traces, case.workload, contender, goal, seed)
            if not result:
                best = contender
                rate, result = highest_rate(attempt, guess, stride=stride)
            # A challenger is searched only if it passes one step above the best so far.
            elif passed := attempt(rate * GRID):
                best = contender
                rate, result = highest_rate(attempt, rate * GRID, stride=1, known=passed)
        found.append(_score(best.name, rate, result or Result([], 0, 0, 0), goal.slo))
    return found


def _attempt(
    traces: Path, name: str, contender: Contender, goal: Goal, seed: int, rate: float
) -> Result | None:
    def simulation(played: Workload, fleet: Fleet, policy: Policy, slo: Slo) -> Simulation:
        if not contender.told_slo:
            slo = Slo()
        clients = [Client(slo, streamed=contender.streamed)] * len(played.sessions)
        built = Simulation(played, fleet, policy, clients, seed)
        built.workers[0].ledger.latency.model.compute = Estimator([x * contender.model_error for x in PRIOR])
        for worker in built.workers:
            worker.sees_cpu_tier = contender.sees_cpu_tier
        return built

    skip = TUNING_SHARE if name in (*TRACES, "generated agents") else 0.0
    return trial(
        workload(name, traces, rate, seed), contender.fleet, contender.policy(), goal, skip, simulation
    )


def _score(name: str, rate: float, result: Result, slo: Slo) -> Score:
    outcomes: list[Outcome] = sorted(result.outcomes, key=lambda outcome: outcome.prompt_tokens)
    summary = summarize(outcomes, slo)
    longest = summarize(outcomes[len(outcomes) * 9 // 10 :], slo)
    offered = max(summary.offered, 1)
    score = Score(
        name, rate, summary.ttft.p50, summary.failed / offered, longest.attainment, result.slices / offered
    )
    if not result.conversations:
        return score
    seconds = ConversationSummary.of(result.conversations).seconds
    return replace(score, median_seconds=seconds.p50, p99_seconds=seconds.p99)
