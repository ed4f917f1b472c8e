"""Interactive traffic beside a batch class that never ends, on the conversation trace."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.goodput.cases import ENGINE, FLEET, SLOS
from benchmarks.goodput.workloads import TUNING_SHARE, workload
from benchmarks.harm.scenario import Scenario
from kvrouter import Policy
from kvrouter_loadtest.reports.measures import Outcome, Slo
from kvrouter_loadtest.simulator import Client, Fleet
from kvrouter_loadtest.simulator.baselines import LMetric
from kvrouter_loadtest.workloads.workload import MAX_ID, Session, Turn
from kvrouter_policies.goodput import Goodput

# Half of the default policy's strict goodput, in req/s.
RATE = 6.5
SECONDS = 200
WARM_UP_SECONDS = 40
# Each sends its next request when its last has ended. So many keep a queue for every worker.
BATCH_CLIENTS = 400
INTERACTIVE = Client(SLOS["A"], priority=1)
BATCH = Client(Slo(), priority=-1)

CONTENDERS: dict[str, tuple[Callable[[], Policy], Fleet]] = {
    "goodput": (Goodput, FLEET),
    "lmetric": (LMetric, FLEET),
    "lmetric, vLLM's priorities": (
        LMetric,
        replace(FLEET, engine=replace(ENGINE, scheduling_policy="priority")),
    ),
}


@dataclass(frozen=True)
class Mix:
    attainment: float  # of the interactive requests
    work: float  # seconds of GPU time that the requests ended in a second are worth


class _Over(Exception):
    pass


def play(traces: Path, contender: str, interactive: bool, batch: bool, seed: int) -> Mix:
    trace = workload("conversation", traces, RATE, seed)
    judged = trace.sessions[round(TUNING_SHARE * len(trace.sessions)) :]
    sessions = []
    if interactive:
        sessions = [replace(each, start=each.start - judged[0].start) for each in judged]
    clients = [INTERACTIVE] * len(sessions)
    if batch:
        turns = [_unrelated(each.turns[0], copy) for copy in (1, 2) for each in trace.sessions]
        sessions += [Session(0, tuple(turns[each::BATCH_CLIENTS])) for each in range(BATCH_CLIENTS)]
        clients += [BATCH] * BATCH_CLIENTS
    policy, fleet = CONTENDERS[contender]
    simulation = Scenario(fleet, replace(trace, sessions=tuple(sessions)), tuple(clients)).build(policy())
    outcomes: list[Outcome] = []

    def take(outcome: Outcome) -> None:
        outcomes.append(outcome)
        if simulation.clock.now > SECONDS + 2 * INTERACTIVE.max_wait:
            raise _Over

    with suppress(_Over):
        simulation.run(take)
    due = [each for each in sessions if not each.turns[1:] and WARM_UP_SECONDS <= each.start < SECONDS]
    met = sum(
        client is INTERACTIVE and WARM_UP_SECONDS <= outcome.arrival < SECONDS and client.slo.met_by(outcome)
        for client, outcome in zip(simulation.sent_by, outcomes, strict=False)
    )
    ended = [each for each in outcomes if each.served and WARM_UP_SECONDS <= each.token_times[-1] < SECONDS]
    return Mix(met / max(len(due), 1), sum(map(_worth, ended)) / (SECONDS - WARM_UP_SECONDS))


def _unrelated(turn: Turn, copy: int) -> Turn:
    """The same lengths, under other block ids."""
    return replace(turn, hash_ids=tuple(each ^ copy * (MAX_ID >> 6) for each in turn.hash_ids))


def _worth(outcome: Outcome) -> float:
    """What no schedule could save: the prefill of its uncached tokens, and the reading of its context."""
    costs = ENGINE.costs
    new = outcome.prompt_tokens - (outcome.cached_tokens or 0)
    per_token = costs.linear_per_token + costs.other_per_token
    prefill = per_token * new + costs.per_pair * new * (outcome.prompt_tokens - new / 2)
    return prefill + outcome.output_tokens * (per_token + costs.per_context_token * outcome.prompt_tokens)
