"""The requests that are meant for one worker, and what that worker should be sent next."""

from bisect import insort
from math import inf
from operator import attrgetter

from kvrouter import Request, Warm, Worker
from kvrouter_policies.goodput.job import Job, claimed_job
from kvrouter_policies.goodput.streams import Streams

# With no more prefill queued than this, a worker could run dry before the policy is asked again.
LOW_BACKLOG_SECONDS = 0.03
# In TPOT targets. Shorter slices gain little, and each is a call with the whole prefix.
MIN_SLICE = 2.0
# What is late must soon give way to what is not.
LATE_SLICE_SECONDS = 0.3
# Of a mean answer: memory left for each running one to grow into.
HEADROOM = 0.25
# A worker is full when one more request would make its plain TPOT this share of a target.
FULL_SHARE = 0.87
# Of a worker's time, the least that prefill is expected to get.
MIN_PREFILL_SHARE = 0.1


def _room(worker: Worker) -> float:
    return worker.free_kv_tokens - HEADROOM * worker.mean_output_tokens * worker.decoding


def has_room(worker: Worker, request: Request) -> bool:
    if not worker.in_flight:
        return True
    tokens = request.prompt_tokens
    if not request.warmable_tokens:
        tokens = min(tokens, worker.kv_tokens // 4)  # it may be a batch, whose prompts take turns
    return tokens <= _room(worker) and not worker.slot_wait_seconds()


class Lane:
    def __init__(self, worker: Worker, now: float) -> None:
        self.worker = worker
        self.jobs: list[Job] = []
        self._job_seconds = 0.0
        self._job_tokens = 0
        self.slicing: Job | None = None  # its slice is on the worker now
        self.asleep_until = 0.0  # nothing can be sent before then
        self.measure(now)

    def measure(self, now: float) -> None:
        worker = self.worker
        self._claimed = [claimed_job(claim, now) for claim in worker.claims]
        self.backlog = worker.backlog_seconds()
        self.in_flight = worker.in_flight
        self.step = worker.step_seconds()
        self._tpot = self.step / worker.tokens_per_step  # with no prefill
        self.answer_seconds = worker.mean_output_tokens * self._tpot
        self._decoding = worker.decoding
        self._room = _room(worker)
        self._slot_wait = worker.slot_wait_seconds()

    def add(self, job: Job) -> None:
        insort(self.jobs, job, key=attrgetter("rank"))
        self._job_seconds += job.costs[self.worker]
        self._job_tokens += job.tokens
        if self.jobs[0] is job:
            self.asleep_until = 0.0

    def pop(self) -> None:
        del self.jobs[0]
        self._job_seconds = sum(job.costs[self.worker] for job in self.jobs)
        self._job_tokens = sum(job.tokens for job in self.jobs)

    def seconds_to_finish(self, job: Job, cost: float) -> float:
        """Until its first token, if it joined this lane."""
        worker = self.worker
        ahead = self.backlog
        if self.slicing and self.slicing.rank <= job.rank:
            ahead += self.slicing.costs[worker]
        # Most jobs join at the end, so count them all, and take off those that this one would pass.
        ahead += self._job_seconds
        lacking = job.tokens - self._room + self._job_tokens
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
        share = 1.0
        if tpot and self._decoding:
            share = max(1 - self._tpot / tpot, MIN_PREFILL_SHARE)
        wait = max(ahead / share, self._slot_wait)
        if lacking > 0 and self.in_flight:
            # Memory turns over once an answer, which takes about twice its plain steps.
            wait = max(wait, lacking / worker.kv_tokens * 2 * self.answer_seconds)
        return wait + cost / share + 2 * self.step

    def too_slow_for(self, job: Job) -> bool:
        tpot = job.request.slo.tpot or inf
        # One more request cannot double a step, so most lanes need no prediction.
        if not self.in_flight or 2 * self._tpot <= tpot:
            return False
        return self.worker.step_seconds(job.request) > FULL_SHARE * tpot * self.worker.tokens_per_step

    def offer(self, job: Job, now: float) -> Warm | bool:
        """Returns whether the worker takes all that is left of the job now; or else a slice that it does."""
        worker = self.worker
        backlog = worker.backlog_seconds()
        max_backlog = 0 if self.slicing else LOW_BACKLOG_SECONDS
        if backlog > max_backlog:
            self.asleep_until = now + (backlog - LOW_BACKLOG_SECONDS) / 2
            return False
        if any(claimed_job(claim, now).rank < job.rank for claim in worker.claims):
            return False
        if not has_room(worker, job.request):
            job.blocked_since.setdefault(worker, now)
            return False
        streams = Streams(worker, backlog, now)
        if worker.in_flight and worker.step_seconds(job.request) > FULL_SHARE * streams.step_target:
            job.blocked_since.setdefault(worker, now)
            return False
        return self._pace(job, streams, backlog, now)

    def _pace(self, job: Job, streams: Streams, backlog: float, now: float) -> Warm | bool:
        """As `offer`, for a worker that has room: its streams decide how much prefill it can bear."""
        request = job.request
        worker = self.worker
        cost = worker.prefill_seconds(request)
        chunk = worker.chunk_seconds(request)
        affordable = streams.allowance(chunk)
        longest = streams.longest_gap(chunk)
        if job.late and (worker.in_flight or now > max(job.deadline, job.queued_at)):
            longest = min(longest, LATE_SLICE_SECONDS)
        most = min(affordable, longest - backlog)
        if cost <= most:
            return True

        tokens = worker.prefix_within(request, most)
        sliceable = 0 < tokens <= request.warmable_tokens and tokens < job.tokens
        enough = cost
        if sliceable:
            enough = min(cost, longest, MIN_SLICE * streams.tpot)
        # One that cannot be sliced might never find the slack, and a stall is better than shedding it.
        may_wait = sliceable or now < request.arrival + request.slo.max_wait / 2
        if affordable < enough and may_wait:
            self.asleep_until = now + max(backlog, streams.seconds_to_earn(enough - affordable - backlog))
            return False
        if not sliceable:
            return True
        if backlog:
            return False
        self.slicing = job
        job.blocked_since.clear()
        job.cost = cost - most
        job.costs[worker] = job.cost
        job.set_rank(now, job.late)
        return Warm(request, worker, tokens)
