"""What each of the default policy's heuristics earns: the figures without it, on the tuning data."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from statistics import mean
from unittest.mock import patch

from benchmarks.goodput.cases import FLEET, SLOS
from benchmarks.goodput.workloads import TUNING_SHARE, workload
from benchmarks.harm import batch
from benchmarks.harm.generator import Generated
from benchmarks.harm.scenario import attainment
from benchmarks.harm.verdict import full_queue_tokens_per_second
from kvrouter_loadtest.reports.measures import summarize
from kvrouter_loadtest.simulator.exchange import REFUSED
from kvrouter_loadtest.simulator.search import Goal, trial
from kvrouter_policies.goodput import Goodput

SEED = 7
SCENARIOS = range(32)
# Near the plain goodput, in req/s.
TRACE_RUNS = (("conversation", "B", 20.4), ("synthetic", "A", 21.0))

# The constants that turn each off.
ABLATIONS: dict[str, dict[str, float]] = {
    "Nothing": {},
    "Holding requests behind a worker's prefills": {"LOW_BACKLOG_SECONDS": inf},
    "Queueing more where TTFT targets are loose": {"BACKLOG_SHARE": 0},
    "Counting a second of prefill four times": {"PREFILL_HARM": 0},
    "Leaving a cache to meet a deadline": {"MISS_SECONDS": 0},
    "Packing short prompts while long ones are late": {"PACK_WEIGHT": 0.1},
    "Spreading answers by their decode time": {"SPREAD_WEIGHT": 0},
    "A least length of slice": {"MIN_SLICE": 1e-9},
    "Slicing what others may overtake": {"OVERTAKEN_SHARE": inf},
    "Memory and slots kept for higher classes": {"CLASS_RESERVE": 0},
    "Serving a late request before it is shed": {"OVERLOAD_SHARE": -1},
    "Credit for a late request's wait": {"LATE_AGE_WEIGHT": 0},
    "Shedding costly requests first": {"COSTLY": inf},
    "Queueing more for late requests": {"LATE_BACKLOG_STEPS": 1},
    "Expecting prefill to get only the streams' spare time": {"MIN_PREFILL_SHARE": 1},
    "Copying a prefix for a lasting queue": {"MIN_AGE": inf},
    "No admission near the TPOT target": {"FULL_SHARE": inf},
}


@dataclass(frozen=True)
class Ablated:
    traces: list[float]  # attainments, like the next
    scenarios: list[float]
    refused: int  # in the scenarios
    tokens_per_second: list[float]  # in the scenarios, with a full queue
    beside_batch: float  # attainment


def measure(traces: Path, name: str) -> Ablated:
    with ExitStack() as stack:
        for constant, value in ABLATIONS[name].items():
            for module in _modules_with(constant):
                stack.enter_context(patch.object(module, constant, value))
        generated = [Generated(seed) for seed in SCENARIOS]
        plays = [each.as_drawn().play(Goodput()) for each in generated]
        return Ablated(
            [_trace_attainment(traces, *run) for run in TRACE_RUNS],
            [attainment(played) for played in plays],
            sum(outcome.error == REFUSED for played in plays for _, outcome in played),
            [full_queue_tokens_per_second(each, Goodput()) for each in generated],
            batch.play(traces, "goodput", interactive=True, batch=True, seed=SEED).attainment,
        )


def row(name: str, ablated: Ablated, whole: Ablated) -> list[str]:
    changes = [100 * (ours - theirs) for ours, theirs in zip(ablated.scenarios, whole.scenarios, strict=True)]
    speeds = zip(ablated.tokens_per_second, whole.tokens_per_second, strict=True)
    return [
        name,
        *(f"{100 * (ours - theirs):+.1f}" for ours, theirs in zip(ablated.traces, whole.traces, strict=True)),
        f"{mean(changes):+.1f}",
        f"{min(changes):+.1f}",
        f"{100 * (ablated.beside_batch - whole.beside_batch):+.1f}",
        f"{min(ours / theirs for ours, theirs in speeds):.2f}",
        f"{ablated.refused - whole.refused:+}",
    ]


def _modules_with(constant: str) -> list[object]:
    policy = [module for name, module in sys.modules.items() if name.startswith(Goodput.__module__)]
    found: list[object] = [module for module in policy if hasattr(module, constant)]
    if not found:
        raise LookupError(f"the policy has no constant {constant}")
    return found


def _trace_attainment(traces: Path, name: str, slo: str, rate: float) -> float:
    whole = workload(name, traces, rate, SEED)
    tuning = replace(whole, sessions=whole.sessions[: round(TUNING_SHARE * len(whole.sessions))])
    result = trial(tuning, FLEET, Goodput(), Goal(SLOS[slo], attainment=0))
    assert result
    return summarize(result.outcomes, SLOS[slo]).attainment
