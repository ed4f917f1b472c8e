"""Holds requests in a lane for each worker, and binds one only when its worker can take it.

The lanes are laid out afresh several times a second. In between, an arrival joins the best of them.
"""

from collections import Counter
from collections.abc import Container, Iterator
from math import inf
from operator import attrgetter

from kvrouter import Claim, Decision, Refuse, Request, Worker
from kvrouter_policies.goodput import handover
from kvrouter_policies.goodput.greedy import MAX_WEIGHED, PREFILL_HARM
from kvrouter_policies.goodput.lane import SAFETY, Job, Lane

REPLAN_SECONDS = 0.15
RECOST_SECONDS = 1.0
# Jobs laid out for each worker: in all, and of the late ones.
MAX_PLANNED, MAX_PLANNED_LATE = 64, 1
# A job stays with its cache and misses its deadline, if meeting it elsewhere would cost this many seconds.
MISS_SECONDS = 5.0
# Of an answer's decode time. While long prefills are late, the others are packed on the busiest workers,
# which leaves some light enough to prefill fast.
SPREAD_WEIGHT, PACK_WEIGHT = 0.1, -0.3
LONG_SECONDS, PACK_SECONDS = 0.5, 1.0
# A worker that has had no room for this long counts as worse by each further second.
BLOCKED_SECONDS = 3.0
# A job that got a slice this recently is being served, and is not refused.
SERVED_SECONDS = 2.0
# With more of the last few hundred requests refused, the fleet is overloaded. A late prompt then takes the
# memory that timely ones are about to need, so it goes only where this share of it stays free.
OVERLOAD_REFUSED, REFUSAL_WEIGHT, OVERLOAD_FREE_SHARE = 0.05, 0.005, 0.5


class Deadlines:
    def __init__(self) -> None:
        self.queued: dict[Request, Job] = {}
        self._lanes: dict[Worker, Lane] = {}
        self._planned_at = self._pack_until = -inf
        self._typical_prefill = self._refused_share = 0.0

    def schedule(self, new: list[Request], waiting: Container[Request], now: float) -> Iterator[Decision]:
        """`new` are the waiting requests that are not yet `queued`."""
        arrivals = [job for request in new if (job := self._admit(request, now))]
        if now - self._planned_at > REPLAN_SECONDS:
            yield from self._prune(waiting, now)
            self._replan(now)
        elif arrivals:
            for job in arrivals:
                self._cost(job, now)
                for lane in filter(None, map(self._lanes.get, job.costs)):
                    lane.measure(now)
                self._assign(job, now)
        for lane in self._lanes.values():
            while lane.jobs and lane.asleep_until <= now:
                job = lane.jobs[0]
                if job.request in waiting:
                    if not (decision := self._decide(job, lane, now)):
                        break
                    yield decision
                lane.pop()
                del self.queued[job.request]

    def claims(self, worker: Worker) -> Iterator[Claim]:
        if lane := self._lanes.get(worker):
            slicing = [lane.slicing] if lane.slicing and worker.backlog_seconds() else []
            yield from (Claim(job.request, job.costs[worker], job.late) for job in slicing + lane.jobs)

    def _admit(self, request: Request, now: float) -> Job | None:
        """One that is back from a slice returns to its lane."""
        for lane in self._lanes.values():
            if (job := lane.slicing) and job.request is request:
                self.queued[request], job.served_at = job, now
                lane.slicing, lane.asleep_until = None, 0.0
                lane.add(job)
                return None
        self._refused_share *= 1 - REFUSAL_WEIGHT
        self.queued[request] = Job(request, now)
        return self.queued[request]

    def _prune(self, waiting: Container[Request], now: float) -> Iterator[Decision]:
        for request, job in list(self.queued.items()):
            if request not in waiting:
                del self.queued[request]
            elif now >= max(job.refusable_at, job.served_at + SERVED_SECONDS):
                del self.queued[request]
                self._refused_share += REFUSAL_WEIGHT
                yield Refuse(request)

    def _replan(self, now: float) -> None:
        self._planned_at, old, self._lanes = now, self._lanes, {}
        for worker, lane in old.items():
            # With no backlog, the slice's client has left.
            if lane.slicing and worker.backlog_seconds():
                self._lane(worker).slicing = lane.slicing
        for job in self.queued.values():
            if now - job.costed_at > RECOST_SECONDS * (3 if now > job.deadline else 1) or job.outdated:
                self._cost(job, now)
            job.set_rank(now)
        planned: Counter[tuple[str, bool]] = Counter()
        for job in sorted(self.queued.values(), key=attrgetter("rank")):
            kind = job.request.model, job.late
            lanes = max(len(job.costs), *map(len, job.workers))
            within = planned[kind] < (MAX_PLANNED_LATE if job.late else MAX_PLANNED) * lanes
            if within or any(not (worker.in_flight or self._lane(worker).jobs) for worker in job.costs):
                planned[kind] += 1
                if job.late and job.cost > LONG_SECONDS and job.request.arrival < now - REPLAN_SECONDS:
                    self._pack_until = now + PACK_SECONDS
                self._assign(job, now)

    def _lane(self, worker: Worker) -> Lane:
        return self._lanes.get(worker) or self._lanes.setdefault(worker, Lane(worker, self._planned_at))

    def _cost(self, job: Job, now: float) -> None:
        request, first = job.request, not job.workers
        job.workers = request.workers, request.prefillers
        weighed = dict.fromkeys(
            worker for each in job.workers for worker in request.shortlist(each, MAX_WEIGHED)
        )
        job.costs = {worker: worker.prefill_seconds(request) for worker in weighed}
        job.cost, job.costed_at = min(job.costs.values()), now
        job.set_rank(now)
        if first:
            self._typical_prefill += 0.05 * (job.cost - self._typical_prefill)

    def _assign(self, job: Job, now: float) -> None:
        lanes = [self._lane(worker) for worker in job.costs]
        packing = now < self._pack_until and not (job.late or job.request.prefillers)
        # A worker that has nothing to do is never passed over for the sake of packing.
        weight = (
            PACK_WEIGHT if packing and all(lane.in_flight or lane.jobs for lane in lanes) else SPREAD_WEIGHT
        )
        left = inf if job.late else (job.deadline - now) / SAFETY
        best, least, in_time = lanes[0], inf, True
        for lane in lanes:
            cost = job.costs[lane.worker]
            finish = lane.seconds_to_finish(job, cost)
            score = finish + PREFILL_HARM * cost + weight * lane.answer_seconds
            if finish > left or lane.too_slow_for(job):
                score += MISS_SECONDS
            if lane.worker in job.blocked_since:
                score += max(now - job.blocked_since[lane.worker] - BLOCKED_SECONDS, 0)
            if score < least:
                best, least, in_time = lane, score, finish <= left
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
        overloaded = self._refused_share > OVERLOAD_REFUSED and worker.in_flight
        if (
            job.late
            and overloaded
            and worker.free_kv_tokens - job.tokens < OVERLOAD_FREE_SHARE * worker.kv_tokens
        ):
            return None
        taken = lane.takes(job, now)
        if taken is not True:
            return taken or None
        send = handover.send(job.request, worker, self._typical_prefill)
        if send is None and job.request.workers:
            job.blocked_since.setdefault(worker, now - BLOCKED_SECONDS)
        return send
