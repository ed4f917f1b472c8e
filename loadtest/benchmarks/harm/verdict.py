"""One policy's figures in one generated scenario, and whether they show harm beside the rivals'."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.harm.generator import Generated
from benchmarks.harm.scenario import attainment
from kvrouter import Policy, Request, Worker
from kvrouter_loadtest.simulator.exchange import REFUSED
from kvrouter_policies.affinity import CacheAware
from kvrouter_policies.balance import RoundRobin
from kvrouter_policies.goodput import Goodput

MAX_POINTS_LOST = 2.0
MIN_THROUGHPUT = 0.95
MAX_TTFT = 1.1


class LeastLoaded(Policy):
    def choose(self, request: Request, workers: Sequence[Worker]) -> Worker:
        return min(workers, key=lambda worker: worker.in_flight)


RIVALS = (RoundRobin, CacheAware, LeastLoaded)


@dataclass(frozen=True)
class Figures:
    attainment: float
    refused: int
    all_ended_in_time: bool  # within the queue timeout
    tokens_per_second: float  # with a full queue
    low_load_ttft: float  # the median


def full_queue_tokens_per_second(generated: Generated, policy: Policy) -> float:
    outcomes = [outcome for _, outcome in generated.with_full_queue().play(policy)]
    return sum(outcome.output_tokens for outcome in outcomes) / max(outcome.latency for outcome in outcomes)


def measure(generated: Generated, policy: Callable[[], Policy]) -> Figures:
    played = generated.as_drawn().play(policy())
    quiet = [outcome for _, outcome in generated.at_low_load().play(policy())]
    return Figures(
        attainment(played),
        sum(outcome.error == REFUSED for _, outcome in played),
        all(outcome.served and outcome.latency <= client.max_wait for client, outcome in played),
        full_queue_tokens_per_second(generated, policy()),
        median(outcome.ttft for outcome in quiet if outcome.served),
    )


@dataclass(frozen=True)
class Verdict:
    """Each figure is beside that of whichever rival does best by it."""

    points_gained: float
    throughput: float
    needless_refusals: int
    ttft: float

    @classmethod
    def of(cls, ours: Figures, rivals: Sequence[Figures]) -> "Verdict":
        needless = any(rival.all_ended_in_time for rival in rivals)
        return cls(
            100 * (ours.attainment - max(rival.attainment for rival in rivals)),
            ours.tokens_per_second / max(rival.tokens_per_second for rival in rivals),
            ours.refused if needless else 0,
            ours.low_load_ttft / min(rival.low_load_ttft for rival in rivals),
        )

    @property
    def harms(self) -> list[str]:
        missed = {
            "attainment": self.points_gained < -MAX_POINTS_LOST,
            "throughput": self.throughput < MIN_THROUGHPUT,
            "refusals": self.needless_refusals > 0,
            "TTFT": self.ttft > MAX_TTFT,
        }
        return [name for name, is_missed in missed.items() if is_missed]


def judge(seed: int) -> Verdict:
    generated = Generated(seed)
    return Verdict.of(measure(generated, Goodput), [measure(generated, rival) for rival in RIVALS])
