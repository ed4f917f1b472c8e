"""Holds requests in a lane for each worker, and binds one only when its worker can take it.

The lanes hold the most urgent jobs, and are laid out afresh several times a second. The rest are a backlog.
"""

from collections.abc import Container, Generator, Iterator
from math import inf
from operator import attrgetter

from kvrouter import Claim, Copy, Decision, Refuse, Request, Wait, Warm, Worker
from kvrouter_policies.goodput import handover
from kvrouter_policies.goodput.copying import seconds_with_copy
from kvrouter_policies.goodput.costs import MISS_SECONDS, PREFILL_HARM, compute_seconds
from kvrouter_policies.goodput.demand import Demand
from kvrouter_policies.goodput.gate import Hold, Slice, offer
from kvrouter_policies.goodput.job import Job
from kvrouter_policies.goodput.lane import Lane
from kvrouter_policies.goodput.layout import Layout
from kvrouter_policies.goodput.pressure import Pressure
from kvrouter_policies.goodput.reasons import Reason
from kvrouter_policies.goodput.room import lack_of_room
from kvrouter_policies.goodput.shedding import REVIEW_SECONDS, Shedding
from kvrouter_policies.goodput.spill import Spill
from kvrouter_policies.goodput.yielding import yielding_of

REPLAN_SECONDS = 0.15
# The least time for which a lane that can send nothing is left alone, unless its worker's load changes.
RETRY_SECONDS = 0.02
# Of the latest request, in the typical prefill.
TYPICAL_WEIGHT = 0.05


class Deadlines:
    def __init__(self, demand: Demand) -> None:
        self.jobs: dict[Request, Job] = {}  # those on a slice too
        self._demand = demand
        self._layout = Layout()
        self._shedding = Shedding()
        self._spill = Spill()
        self._new: list[Job] = []
        self._planned_at = -inf
        self._typical_prefill = 0.0

    def add(self, request: Request, pressure: Pressure, now: float) -> None:
        if job := self.jobs.get(request):
            job.served_at = now
            self._layout.put_back(job, now)
            return
        job = Job(request, now)
        job.pressure = pressure
        job.set_costs(now)
        job.set_rank(now)
        job.work = job.cost
        self._typical_prefill += TYPICAL_WEIGHT * (job.cost - self._typical_prefill)
        self.jobs[request] = job
        self._new.append(job)
        self._layout.add(job)
        self._shedding.add(job)

    def forget(self, request: Request) -> None:
        if job := self.jobs.pop(request, None):
            self._layout.remove(job)
            self._shedding.remove(job)

    def schedule(self, waiting: Container[Request], now: float) -> Iterator[Decision]:
        if now - self._planned_at > REPLAN_SECONDS:
            yield from self._shed_load(waiting, now)
            self._replan(now)
        has_sent = True
        while has_sent:
            self._layout.fill(waiting, now)
            has_sent = False
            for lane in list(self._layout.lanes.values()):
                if lane.jobs and not lane.is_asleep(now):
                    has_sent |= yield from self._serve(lane, waiting, now)
            if not has_sent and self.jobs:
                has_sent = yield from self._use_free_workers(waiting, now)
        while self._new:
            job = self._new.pop()
            if job.request in waiting and not job.reason:
                yield from _hold(job, self._layout.reason_for(job))

    def claims(self, worker: Worker) -> Iterator[Claim]:
        lane = self._layout.lanes.get(worker)
        if lane is None:
            return
        jobs = [job for job in lane.jobs if not job.passable]
        if lane.slicing and worker.backlog_seconds():  # else the slice hangs
            jobs.insert(0, lane.slicing)
        for job in jobs:
            yield Claim(job.request, job.costs[worker], job.late)

    def _shed_load(self, waiting: Container[Request], now: float) -> Iterator[Decision]:
        shedding = self._shedding
        for job in shedding.due(now):
            if self.jobs.get(job.request) is not job:
                continue
            is_being_served = job.request not in waiting or now - job.served_at < REVIEW_SECONDS
            if now >= job.shed_at and job.request.continues and job.pressure:
                job.pressure.prolong(now)  # a turn that has waited so long shows an overload by itself
            is_protected = job.is_protected(now)
            if now >= job.shed_at and not (is_being_served or is_protected):
                yield self._serve_or_refuse(job, now)
            elif not job.starved and (is_protected or not shedding.is_overloaded(job, now)):
                self._layout.promote(job, now)
            next_review = now + REVIEW_SECONDS
            if now < job.shed_at:
                next_review = min(next_review, job.shed_at)
            shedding.review_at(job, next_review)
        shedding.drop_stale(self.jobs, now)

    def _serve_or_refuse(self, job: Job, now: float) -> Decision:
        """It is refused only if no worker can take it without holding up a timely job."""
        self._layout.remove(job)
        job.moved_to = None
        job.set_costs(now)
        priority = job.request.slo.priority
        for worker in sorted(job.costs, key=job.costs.__getitem__):
            lane = self._layout.lane(worker, now)
            if all(other.late or other.request.slo.priority < priority for other in lane.jobs):
                outcome = self._offer(job, lane, now)
                if not isinstance(outcome, Hold):
                    return outcome
        self._shedding.count_shed(job, now)
        self.forget(job.request)
        return Refuse(job.request, reason=Reason.SHED)

    def _replan(self, now: float) -> None:
        seconds = min(now - self._planned_at, 2 * REPLAN_SECONDS)
        for worker, lane in self._layout.lanes.items():
            self._spill.count_wait(worker, len(lane.jobs) * seconds, now)
        self._planned_at = now
        self._demand.forget_old(now)
        self._layout.clear(now)

    def _serve(self, lane: Lane, waiting: Container[Request], now: float) -> Generator[Decision, None, bool]:
        """Returns whether a job has left the lane."""
        held: dict[Job, Hold] = {}
        hold = Hold(Reason.QUEUE)
        for job in lane.jobs:
            if job.request not in waiting:
                self.forget(job.request)
                return True
            if job.outdated:
                self._layout.put_back(job, now)
                return True
            if not all(_may_pass(job, other, its.reason, lane.worker) for other, its in held.items()):
                job.passable = True
                continue
            outcome = self._offer(job, lane, now)
            if not isinstance(outcome, Hold):
                job.passable = False
                yield outcome
                return True
            hold = outcome
            held[job] = hold
            job.passable = hold.personal
            if not hold.personal:
                break
        lane.sleep(now + max(hold.seconds, RETRY_SECONDS))
        lane.reason = Reason.QUEUE if hold.personal else hold.reason
        for job in list(lane.jobs):
            if job.request in waiting:
                yield from _hold(job, held[job].reason if job in held else lane.reason)
        return False

    def _offer(self, job: Job, lane: Lane, now: float) -> Decision | Hold:
        """The caller must yield a decision, since the job has then left its lane."""
        worker = lane.worker
        if lane.slicing and worker.backlog_seconds() > worker.foreign_backlog_seconds():
            return Hold(Reason.PREFILL)
        if job.source and seconds_with_copy(job.request, worker, job.source) < inf:
            return self._copy(job, job.source, lane, now)
        taken = offer(job, worker, yielding_of(job, lane, self._demand, now), now)
        if isinstance(taken, Hold):
            return taken
        if isinstance(taken, Slice):
            self._layout.begin_slice(job, lane, taken.seconds_left, now)
            return Warm(job.request, worker, taken.tokens)
        send = handover.send(job.request, worker, self._typical_prefill)
        if send is None:
            return Hold(Reason.DECODER, personal=True)
        if not job.late:
            self._demand.count_timely(job.request, now)
        elif job.pressure:
            job.pressure.count_late(job.request, now)
        self._shedding.count_sent(job, now)
        self.forget(job.request)
        lane.measured_at = -inf
        return send

    def _copy(self, job: Job, source: Worker, lane: Lane, now: float) -> Copy | Hold:
        request = job.request
        if reason := lack_of_room(lane.worker, request):
            return Hold(reason, personal=reason is Reason.MEMORY)
        rest = compute_seconds(request, source)
        self._layout.begin_slice(job, lane, rest, now)
        job.moved_to = lane.worker
        return Copy(request, lane.worker, source)

    def _use_free_workers(self, waiting: Container[Request], now: float) -> Generator[Decision, None, bool]:
        """Predictions may be wrong, so a worker with no job of its own takes another's. True if one did."""
        lanes = self._layout.lanes.values()
        if not any(lane.jobs for lane in lanes):
            return False
        free = [lane for lane in lanes if not (lane.jobs or lane.slicing or lane.is_asleep(now))]
        if not free:
            return False
        held = [
            (job, lane) for lane in lanes for job in lane.jobs if job.request in waiting and not job.outdated
        ]
        held.sort(key=lambda pair: pair[0].rank)
        for lane in sorted(free, key=attrgetter("step")):
            if (yield from self._take_over(held, lane, now)):
                return True
            lane.sleep(now + RETRY_SECONDS)
        return False

    def _take_over(
        self, held: list[tuple[Job, Lane]], free: Lane, now: float
    ) -> Generator[Decision, None, bool]:
        worker = free.worker
        free.measure(now)
        if free.overdue or (worker.in_flight and free.backlog > free.step):
            return False
        for job, home in held:
            request = job.request
            if not (worker in request.workers or worker in request.prefillers):
                continue
            cost = worker.prefill_seconds(request)
            loses_hit = worker.hit(request).total < home.worker.hit(request).total
            extra = cost - job.costs[home.worker]
            is_free = extra <= 0 or not (loses_hit or worker.in_flight)
            saves_it = job.is_urgent(free.step, now) and PREFILL_HARM * extra < MISS_SECONDS
            if not (is_free or saves_it or self._spill.is_worth(home.worker, extra, now)):
                if not worker.in_flight:
                    yield from _hold(job, Reason.CACHE)
                continue
            if not (job.late or free.can_meet_targets(job, cost, now)):
                continue
            job.costs[worker] = cost
            outcome = self._offer(job, free, now)
            if isinstance(outcome, Hold):
                if outcome.personal:
                    continue
                return False
            if loses_hit:
                job.moved_to = worker
                self._spill.reset(home.worker)
            yield outcome
            return True
        return False


def _hold(job: Job, reason: Reason) -> Iterator[Wait]:
    if job.reason != reason:
        job.reason = reason
        yield Wait(job.request, reason)


def _may_pass(job: Job, held: Job, reason: Reason, worker: Worker) -> bool:
    """Whether it may go before a job that is held for a reason of that job's own."""
    if job.request.slo.priority < held.request.slo.priority:
        return False
    if job.kind == held.kind and job.tokens >= held.tokens:
        return False  # it would be held too
    if reason is not Reason.MEMORY:
        return True
    # Those that pass must leave it room, for when the older requests have ended.
    arrival = held.request.arrival
    younger = sum(each.request.prompt_tokens for each in worker.flights if each.request.arrival >= arrival)
    return younger + job.tokens <= max(worker.kv_tokens - held.tokens, worker.kv_tokens / 4)
