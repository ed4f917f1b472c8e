"""Holds requests, and binds each to a worker only when that worker can take it."""

from collections.abc import Container, Iterator
from math import inf
from operator import attrgetter

from kvrouter import Decision, Refuse, Request, Warm, Worker
from kvrouter_policies.goodput import handover
from kvrouter_policies.goodput.lane import Job, Lane, has_room
from kvrouter_policies.goodput.streams import Streams

PREFILL_HARM = 3.0
SAFETY = 1.1
REPLAN_SECONDS = 0.15
RECOST_SECONDS = 1.0
MIN_SLICE = 3.0
LATE_SLICE_SECONDS = 0.3
LATE_PENALTY = 5.0
DECODE_WEIGHT = 0.1
OPEN_SECONDS = 0.03
LATE_ROOM = 0.0
LATE_QUIET = 0.0
LATE_LOOKAHEAD = 1


class Deadlines:
    def __init__(self) -> None:
        self.queued: dict[Request, Job] = {}
        self._lanes: dict[Worker, Lane] = {}
        self._planned_at = -inf
        self._typical_prefill = 0.0

    def schedule(self, new: list[Request], waiting: Container[Request], now: float) -> Iterator[Decision]:
        arrivals = [job for request in new if (job := self._admit(request))]
        if now - self._planned_at > REPLAN_SECONDS:
            yield from self._replan(waiting, now)
        elif arrivals:
            for lane in self._lanes.values():
                lane.measure()
            for job in arrivals:
                self._cost(job, now)
                self._assign(job, now)
        for lane in self._lanes.values():
            while lane.jobs and lane.asleep_until <= now:
                job = lane.jobs[0]
                if job.request in waiting:
                    if not (decision := self._decide(job, lane, now)):
                        break
                    yield decision
                del lane.jobs[0], self.queued[job.request]

    def _admit(self, request: Request) -> Job | None:
        for lane in self._lanes.values():
            if (job := lane.slicing) and job.request is request:
                self.queued[request], lane.slicing, lane.asleep_until = job, None, 0.0
                lane.add(job)
                return None
        deadline = request.arrival + (request.slo.ttft or request.slo.max_wait)
        job = self.queued[request] = Job(request, deadline, request.prompt_tokens)
        return job

    def _replan(self, waiting: Container[Request], now: float) -> Iterator[Decision]:
        self._planned_at = now
        for lane in self._lanes.values():
            lane.jobs, lane.asleep_until = [], 0.0
            lane.measure()
            if not lane.backlog:
                lane.slicing = None  # its client left
        for request, job in list(self.queued.items()):
            if request not in waiting:
                del self.queued[request]
            elif now >= max(job.deadline, request.arrival + request.slo.max_wait, job.sliced_at + 1):
                del self.queued[request]
                yield Refuse(request)
            else:
                if now - job.costed_at > RECOST_SECONDS * (3 if now > job.deadline else 1) or job.workers != _prefillers(request):
                    self._cost(job, now)
                job.set_rank(now + SAFETY * job.cost > job.deadline)
        late = 0
        for job in sorted(self.queued.values(), key=attrgetter("rank")):
            late += job.late
            if late > LATE_LOOKAHEAD * len(self._lanes):
                break
            self._assign(job, now)

    def _cost(self, job: Job, now: float) -> None:
        request = job.request
        first, job.workers = not job.workers, _prefillers(request)
        job.costs = {worker: worker.prefill_seconds(request) for worker in dict.fromkeys(job.workers)}
        job.cost, job.costed_at = min(job.costs.values()), now
        if first:
            self._typical_prefill += 0.05 * (job.cost - self._typical_prefill)
        job.set_rank(now + SAFETY * job.cost > job.deadline)
        for worker in job.costs.keys() - self._lanes.keys():
            self._lanes[worker] = Lane(worker)
            self._lanes[worker].measure()

    def _assign(self, job: Job, now: float) -> None:
        best, least, in_time = None, inf, False
        left = inf if job.late else (job.deadline - now) / SAFETY
        for worker, cost in job.costs.items():
            lane = self._lanes[worker]
            finish = lane.seconds_to_finish(job, cost)
            score = finish + PREFILL_HARM * cost + DECODE_WEIGHT * lane.output * lane.step
            if finish > left:
                score += LATE_PENALTY
            if score < least:
                best, least, in_time = lane, score, finish <= left
        assert best
        if in_time:
            best.add(job)
        else:
            job.set_rank(late=True)
            self._assign(job, now)

    def _decide(self, job: Job, lane: Lane, now: float) -> Decision | None:
        request, worker = job.request, lane.worker
        backlog = worker.backlog_seconds()
        if backlog > (0 if lane.slicing else OPEN_SECONDS):
            lane.asleep_until = now + (backlog - OPEN_SECONDS) / 2
            return None
        if not has_room(worker, job.tokens + int(LATE_ROOM * job.late * worker.kv_tokens)):
            return None
        if job.workers != _prefillers(request):
            self._planned_at = -inf
            return None
        cost, chunk = worker.prefill_seconds(request), worker.chunk_seconds(request)
        streams = Streams(worker, backlog, now)
        affordable, longest = streams.allowance(chunk), streams.longest_gap(chunk)
        # What is late must give way soon to what is not.
        if job.late and (worker.in_flight or now > job.deadline):
            longest = min(longest, LATE_SLICE_SECONDS)
        most = min(affordable, longest - backlog)
        if cost > most:
            tokens = worker.prefix_within(request, most)
            sliceable = 0 < tokens <= request.warmable_tokens and tokens < job.tokens
            enough = min(cost, longest, MIN_SLICE * streams.tpot) if sliceable else cost
            # One that cannot be sliced might never find the slack, and a stall is better than a refusal.
            if affordable < enough and (sliceable or now < request.arrival + request.slo.max_wait / 2):
                lane.asleep_until = now + max(backlog, streams.seconds_to_earn(enough - affordable - backlog))
                return None
            if sliceable:
                if backlog:
                    return None
                job.sliced_at, lane.slicing = now, job
                job.costs[worker] = job.cost = cost - most
                job.set_rank(job.late)
                return Warm(request, worker, tokens)
        return handover.send(request, worker, self._typical_prefill)


def _prefillers(request: Request) -> tuple[Worker, ...]:
    return (*request.workers, *request.prefillers)
