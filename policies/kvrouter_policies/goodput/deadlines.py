"""Holds requests in a lane for each worker, and binds one only when its worker can take it.

The lanes are laid out afresh several times a second. In between, an arrival joins the best of them.
"""

from collections import Counter
from collections.abc import Container, Iterator
from math import inf
from operator import attrgetter

from kvrouter import Claim, Decision, Refuse, Request, Warm, Worker
from kvrouter_policies.goodput import handover
from kvrouter_policies.goodput.greedy import MAX_WEIGHED, PREFILL_HARM
from kvrouter_policies.goodput.job import SAFETY, Job
from kvrouter_policies.goodput.lane import Lane

REPLAN_SECONDS = 0.15
RECOST_SECONDS = 1.0
OVERDUE_RECOST_SECONDS = 3.0
# Jobs laid out for each worker: in all, and of the late ones.
MAX_PLANNED = 64
MAX_PLANNED_LATE = 1
# A job stays with its cache and misses its deadline, if meeting it elsewhere would cost this many seconds.
MISS_SECONDS = 5.0
# Of an answer's decode time. While long prefills are late, the others are packed on the busiest workers,
# which leaves some light enough to prefill fast.
SPREAD_WEIGHT = 0.1
PACK_WEIGHT = -0.3
LONG_SECONDS = 0.5
PACK_SECONDS = 1.0
# A worker that has had no room for this long counts as worse by each further second.
BLOCKED_SECONDS = 3.0
# A job that got a slice this recently is being served, and is not shed.
SERVED_SECONDS = 2.0
# With more of the last few hundred requests shed, the fleet is overloaded.
OVERLOAD_SHED_SHARE = 0.05
SHED_WEIGHT = 0.005
# A late prompt then takes the memory that timely ones are about to need, so it goes only where this share of
# it stays free.
OVERLOAD_FREE_SHARE = 0.5
# Of the latest request, in the typical prefill.
TYPICAL_WEIGHT = 0.05


class Deadlines:
    def __init__(self) -> None:
        self.queued: dict[Request, Job] = {}
        self._lanes: dict[Worker, Lane] = {}
        self._planned_at = -inf
        self._pack_until = -inf
        self._typical_prefill = 0.0
        self._shed_share = 0.0

    def schedule(self, new: list[Request], waiting: Container[Request], now: float) -> Iterator[Decision]:
        """`new` are the waiting requests that are not yet `queued`."""
        arrivals = []
        for request in new:
            if not self._return_from_slice(request, now):
                arrivals.append(self._admit(request, now))
        if now - self._planned_at > REPLAN_SECONDS:
            yield from self._shed_load(waiting, now)
            self._replan(now)
        else:
            for job in arrivals:
                self._cost(job, now)
                for worker in job.costs:
                    if lane := self._lanes.get(worker):
                        lane.measure(now)
                self._assign(job, now)
        for lane in self._lanes.values():
            while lane.jobs and lane.asleep_until <= now:
                job = lane.jobs[0]
                if job.request in waiting:
                    decision = self._decide(job, lane, now)
                    if decision is None:
                        break
                    yield decision
                lane.pop()
                del self.queued[job.request]

    def claims(self, worker: Worker) -> Iterator[Claim]:
        lane = self._lanes.get(worker)
        if lane is None:
            return
        jobs = lane.jobs
        if lane.slicing and worker.backlog_seconds():
            jobs = [lane.slicing, *jobs]
        for job in jobs:
            yield Claim(job.request, job.costs[worker], job.late)

    def _return_from_slice(self, request: Request, now: float) -> bool:
        """Put it back in its lane. False if it has no slice."""
        for lane in self._lanes.values():
            job = lane.slicing
            if job and job.request is request:
                self.queued[request] = job
                job.served_at = now
                lane.slicing = None
                lane.asleep_until = 0.0
                lane.add(job)
                return True
        return False

    def _admit(self, request: Request, now: float) -> Job:
        self._shed_share *= 1 - SHED_WEIGHT
        job = Job(request, now)
        self.queued[request] = job
        return job

    def _shed_load(self, waiting: Container[Request], now: float) -> Iterator[Decision]:
        """Refuse the jobs that have waited too long, and forget those whose clients have left."""
        for request, job in list(self.queued.items()):
            if request not in waiting:
                del self.queued[request]
            elif now >= max(job.shed_at, job.served_at + SERVED_SECONDS):
                del self.queued[request]
                self._shed_share += SHED_WEIGHT
                yield Refuse(request)

    def _replan(self, now: float) -> None:
        self._planned_at = now
        old_lanes = self._lanes
        self._lanes = {}
        for worker, lane in old_lanes.items():
            # With no backlog, the slice's client has left.
            if lane.slicing and worker.backlog_seconds():
                self._lane(worker).slicing = lane.slicing
        for job in self.queued.values():
            max_age = OVERDUE_RECOST_SECONDS if now > job.deadline else RECOST_SECONDS
            if now - job.costed_at > max_age or job.outdated:
                self._cost(job, now)
            job.set_rank(now)
        planned: Counter[tuple[str, bool]] = Counter()
        for job in sorted(self.queued.values(), key=attrgetter("rank")):
            kind = (job.request.model, job.late)
            if planned[kind] >= _max_planned(job) and not self._has_idle_worker(job):
                continue
            planned[kind] += 1
            has_waited = job.request.arrival < now - REPLAN_SECONDS
            if job.late and job.cost > LONG_SECONDS and has_waited:
                self._pack_until = now + PACK_SECONDS
            self._assign(job, now)

    def _has_idle_worker(self, job: Job) -> bool:
        return any(not (worker.in_flight or self._lane(worker).jobs) for worker in job.costs)

    def _lane(self, worker: Worker) -> Lane:
        if worker not in self._lanes:
            self._lanes[worker] = Lane(worker, self._planned_at)
        return self._lanes[worker]

    def _cost(self, job: Job, now: float) -> None:
        request = job.request
        is_new = not job.workers
        job.workers = (request.workers, request.prefillers)
        job.costs = {}
        for candidates in job.workers:
            for worker in request.shortlist(candidates, MAX_WEIGHED):
                if worker not in job.costs:
                    job.costs[worker] = worker.prefill_seconds(request)
        job.cost = min(job.costs.values())
        job.costed_at = now
        job.set_rank(now)
        if is_new:
            self._typical_prefill += TYPICAL_WEIGHT * (job.cost - self._typical_prefill)

    def _assign(self, job: Job, now: float) -> None:
        lanes = [self._lane(worker) for worker in job.costs]
        packing = now < self._pack_until and not (job.late or job.request.prefillers)
        weight = SPREAD_WEIGHT
        # A worker that has nothing to do is never passed over for the sake of packing.
        if packing and all(lane.in_flight or lane.jobs for lane in lanes):
            weight = PACK_WEIGHT
        seconds_left = inf if job.late else (job.deadline - now) / SAFETY
        best = lanes[0]
        best_score = inf
        in_time = True
        for lane in lanes:
            cost = job.costs[lane.worker]
            finish = lane.seconds_to_finish(job, cost)
            score = finish + PREFILL_HARM * cost + weight * lane.answer_seconds
            if finish > seconds_left or lane.too_slow_for(job):
                score += MISS_SECONDS
            if lane.worker in job.blocked_since:
                score += max(now - job.blocked_since[lane.worker] - BLOCKED_SECONDS, 0)
            if score < best_score:
                best = lane
                best_score = score
                in_time = finish <= seconds_left
        if in_time:
            best.add(job)
        else:
            job.set_rank(now, late=True)
            self._assign(job, now)

    def _decide(self, job: Job, lane: Lane, now: float) -> Decision | None:
        if job.outdated:
            self._planned_at = -inf
            return None
        worker = lane.worker
        overloaded = self._shed_share > OVERLOAD_SHED_SHARE
        if overloaded and job.late and worker.in_flight:
            free_tokens = worker.free_kv_tokens - job.tokens
            if free_tokens < OVERLOAD_FREE_SHARE * worker.kv_tokens:
                return None
        taken = lane.offer(job, now)
        if isinstance(taken, Warm):
            return taken
        if not taken:
            return None
        send = handover.send(job.request, worker, self._typical_prefill)
        if send is None and job.request.workers:
            job.blocked_since.setdefault(worker, now - BLOCKED_SECONDS)
        return send


def _max_planned(job: Job) -> int:
    """Of the jobs of its model that are, like it, late or not."""
    workers, prefillers = job.workers
    lanes = max(len(job.costs), len(workers), len(prefillers))
    return lanes * (MAX_PLANNED_LATE if job.late else MAX_PLANNED)
