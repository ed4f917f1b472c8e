"""A waiting request, and its place in the order of service."""

from collections.abc import Sequence
from math import inf

from kvrouter import SLO, Claim, Request, Worker

# On predicted times.
SAFETY = 1.1
# Among the late, a second of waiting makes up for this much prefill. By cost alone, more would be shed.
LATE_AGE_WEIGHT = 0.3


def has_target(slo: SLO) -> bool:
    return bool(slo.ttft or slo.tpot or slo.itl)


class Job:
    def __init__(self, request: Request, now: float) -> None:
        slo = request.slo
        self.request = request
        self.tokens = request.prompt_tokens
        self.deadline = request.arrival + (slo.ttft or slo.max_wait)
        self.shed_at = inf
        if has_target(slo):
            self.shed_at = max(self.deadline, request.arrival + slo.max_wait)
        self.queued_at = now  # a retry may come long after its arrival
        self.served_at = now
        self.blocked_since: dict[Worker, float] = {}  # by the workers that had no room for it
        self.workers: tuple[Sequence[Worker], ...] = ()  # that could prefill it when it was costed
        # Seconds of prefill left, by worker, and the least of them.
        self.costs: dict[Worker, float] = {}
        self.cost = 0.0
        self.costed_at = -inf
        self.late = False
        self.rank = (False, 0, False, 0.0)

    @property
    def outdated(self) -> bool:
        return self.workers != (self.request.workers, self.request.prefillers)

    def set_rank(self, now: float, late: bool = False) -> None:
        """By deadline, with long prefills behind. Then the late, and last those that would end too late."""
        done = now + SAFETY * self.cost
        self.late = late or done > self.deadline
        deadline_weight = LATE_AGE_WEIGHT if self.late else 1
        order = self.cost + self.deadline * deadline_weight
        self.rank = (self.late, -self.request.slo.priority, done > self.shed_at, order)


def claimed_job(claim: Claim, now: float) -> Job:
    """Another replica's. It never ranks higher here than there, so no two wait for each other."""
    job = Job(claim.request, now)
    job.cost = claim.seconds
    job.set_rank(now, claim.late)
    return job
