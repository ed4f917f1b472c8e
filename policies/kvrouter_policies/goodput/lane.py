"""The requests that are meant for one worker, and what that worker should be sent next."""

from bisect import insort
from collections.abc import Sequence
from math import inf
from operator import attrgetter

from kvrouter import SLO, Claim, Request, Warm, Worker
from kvrouter_policies.goodput.streams import Streams

# With no more prefill queued than this, a worker could run dry before the policy is asked again.
LOW_BACKLOG_SECONDS = 0.03
# In TPOT targets. Shorter slices gain little, and each is a call with the whole prefix.
MIN_SLICE = 2.0
# What is late must soon give way to what is not.
LATE_SLICE_SECONDS = 0.3
# Of a mean answer: memory left for each running one to grow into.
HEADROOM = 0.25
# A worker is full when one more request would make its plain steps take this share of a TPOT target.
FULL_SHARE = 0.87
# On predicted times.
SAFETY = 1.1
# Among the late, a second of waiting makes up for this much prefill. By cost alone, more would be refused.
LATE_AGE_WEIGHT = 0.3


def has_target(slo: SLO) -> bool:
    return bool(slo.ttft or slo.tpot or slo.itl)


class Job:
    """A waiting request."""

    def __init__(self, request: Request, now: float) -> None:
        self.request, self.tokens, slo = request, request.prompt_tokens, request.slo
        self.deadline = request.arrival + (slo.ttft or slo.max_wait)
        self.refusable_at = max(self.deadline, request.arrival + slo.max_wait) if has_target(slo) else inf
        # A retry may come long after its arrival.
        self.queued_at = self.served_at = now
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
        order = self.cost + self.deadline * (LATE_AGE_WEIGHT if self.late else 1)
        self.rank = self.late, -self.request.slo.priority, done > self.refusable_at, order


def _claimed(claim: Claim, now: float) -> Job:
    """Another replica's. It never ranks higher here than there, so no two wait for each other."""
    job = Job(claim.request, now)
    job.cost = claim.seconds
    job.set_rank(now, claim.late)
    return job


def _room(worker: Worker) -> float:
    return worker.free_kv_tokens - HEADROOM * worker.mean_output_tokens * worker.decoding


def has_room(worker: Worker, request: Request) -> bool:
    tokens = request.prompt_tokens
    if not request.warmable_tokens:
        tokens = min(tokens, worker.kv_tokens // 4)  # it may be a batch, whose prompts take turns
    return not worker.in_flight or (tokens <= _room(worker) and not worker.slot_wait_seconds())


class Lane:
    def __init__(self, worker: Worker, now: float) -> None:
        self.worker = worker
        self.jobs: list[Job] = []
        self._totals = 0.0, 0  # their seconds and tokens
        self.slicing: Job | None = None  # its slice is on the worker now
        self.asleep_until = 0.0  # nothing can be sent before then
        self.measure(now)

    def measure(self, now: float) -> None:
        worker = self.worker
        self._claimed = [_claimed(claim, now) for claim in worker.claims]
        self.backlog, self.in_flight = worker.backlog_seconds(), worker.in_flight
        self.step, self._decoding = worker.step_seconds(), worker.decoding
        self.answer_seconds = worker.mean_output_tokens * self.step
        self._room, self._slot_wait = _room(worker), worker.slot_wait_seconds()

    def add(self, job: Job) -> None:
        insort(self.jobs, job, key=attrgetter("rank"))
        self._totals = self._totals[0] + job.costs[self.worker], self._totals[1] + job.tokens
        if self.jobs[0] is job:
            self.asleep_until = 0.0

    def pop(self) -> None:
        del self.jobs[0]
        self._totals = sum(job.costs[self.worker] for job in self.jobs), sum(job.tokens for job in self.jobs)

    def seconds_to_finish(self, job: Job, cost: float) -> float:
        """Until its first token, if it joined this lane."""
        ahead, lacking, worker = self.backlog, job.tokens - self._room, self.worker
        if (slicing := self.slicing) and slicing.rank <= job.rank:
            ahead += slicing.costs[worker]
        # Most jobs join at the end.
        ahead, lacking = ahead + self._totals[0], lacking + self._totals[1]
        for other in reversed(self.jobs):
            if other.rank <= job.rank:
                break
            ahead -= other.costs[worker]
            lacking -= other.tokens
        for other in self._claimed:
            if other.rank <= job.rank:
                ahead += other.cost
                lacking += other.tokens
        # Prefill gets only the time that the streams can spare.
        tpot = job.request.slo.tpot
        share = max(1 - self.step / tpot, 0.1) if tpot and self._decoding else 1.0
        wait = max(ahead / share, self._slot_wait)
        if lacking > 0 and self.in_flight:
            # Memory turns over once an answer, which takes about twice its plain steps.
            wait = max(wait, lacking / worker.kv_tokens * 2 * self.answer_seconds)
        return wait + cost / share + 2 * self.step

    def too_slow_for(self, job: Job) -> bool:
        tpot = job.request.slo.tpot or inf
        # The first test only saves time.
        return (
            2 * self.step > tpot
            and self.in_flight > 0
            and self.worker.step_seconds(job.request) > FULL_SHARE * tpot
        )

    def takes(self, job: Job, now: float) -> Warm | bool:
        """Whether the worker can take all that is left of the job now; or else a slice that it can."""
        request, worker = job.request, self.worker
        backlog = worker.backlog_seconds()
        if backlog > (0 if self.slicing else LOW_BACKLOG_SECONDS):
            self.asleep_until = now + (backlog - LOW_BACKLOG_SECONDS) / 2
            return False
        if any(_claimed(claim, now).rank < job.rank for claim in worker.claims):
            return False
        if not has_room(worker, request):
            job.blocked_since.setdefault(worker, now)
            return False
        cost, chunk = worker.prefill_seconds(request), worker.chunk_seconds(request)
        streams = Streams(worker, backlog, now)
        if worker.in_flight and worker.step_seconds(request) > FULL_SHARE * streams.tpot:
            job.blocked_since.setdefault(worker, now)
            return False
        affordable, longest = streams.allowance(chunk), streams.longest_gap(chunk)
        if job.late and (worker.in_flight or now > max(job.deadline, job.queued_at)):
            longest = min(longest, LATE_SLICE_SECONDS)
        most = min(affordable, longest - backlog)
        if cost <= most:
            return True
        tokens = worker.prefix_within(request, most)
        sliceable = 0 < tokens <= request.warmable_tokens and tokens < job.tokens
        enough = min(cost, longest, MIN_SLICE * streams.tpot) if sliceable else cost
        # One that cannot be sliced might never find the slack, and a stall is better than a refusal.
        if affordable < enough and (sliceable or now < request.arrival + request.slo.max_wait / 2):
            self.asleep_until = now + max(backlog, streams.seconds_to_earn(enough - affordable - backlog))
            return False
        if not sliceable or backlog:
            return not sliceable
        self.slicing = job
        job.blocked_since.clear()
        job.costs[worker] = job.cost = cost - most
        job.set_rank(now, job.late)
        return Warm(request, worker, tokens)
