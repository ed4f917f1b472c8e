"""Load shedding: late jobs are refused only under overload, and otherwise moved to the front in time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count
from math import exp, inf

from kvrouter import Request
from kvrouter_policies.goodput.job import Job

# The fleet is overloaded if it would take this share of the queue timeout to serve all that wait, at the
# pace of the last few seconds; or if a job has been shed lately.
OVERLOAD_SHARE = 0.8
PACE_SECONDS = 5.0
# A job of so many typical ones would make as many others late, so for it a short queue is an overload.
COSTLY = 4.0
TYPICAL_WEIGHT = 0.02
SHED_MEMORY_SECONDS = 10.0
# Between two reviews of a job. One that got a slice more recently is being served, and is not shed.
REVIEW_SECONDS = 2.0
# The first review leaves it so many times its prefill, since slices get only a part of a worker's time.
LAST_CALL = 3.0


@dataclass
class _Load:
    """Of one model."""

    waiting_work: defaultdict[int, float]  # by priority
    sent_work: float = 0.0  # fading
    sent_at: float = 0.0
    typical_work: float = 0.0
    shed_at: float = -inf

    def pace(self, now: float) -> float:
        return self.sent_work * exp((self.sent_at - now) / PACE_SECONDS) / PACE_SECONDS


class Shedding:
    def __init__(self) -> None:
        self._loads: defaultdict[str, _Load] = defaultdict(lambda: _Load(defaultdict(float)))
        self._reviews: list[tuple[float, int, Job]] = []
        self._numbers = count()

    def add(self, job: Job) -> None:
        if job.shed_at < inf:
            self._loads[job.request.base_model].waiting_work[job.request.slo.priority] += job.work
            self.review_at(
                job, job.shed_at - min(LAST_CALL * job.work + REVIEW_SECONDS, job.request.slo.max_wait / 2)
            )

    def remove(self, job: Job) -> None:
        if job.shed_at < inf:
            self._loads[job.request.base_model].waiting_work[job.request.slo.priority] -= job.work

    def count_sent(self, job: Job, now: float) -> None:
        load = self._loads[job.request.base_model]
        load.sent_work = load.pace(now) * PACE_SECONDS + job.work
        load.sent_at = now
        load.typical_work += TYPICAL_WEIGHT * (job.work - load.typical_work)

    def count_shed(self, job: Job, now: float) -> None:
        self._loads[job.request.base_model].shed_at = now

    def is_overloaded(self, job: Job, now: float) -> bool:
        slo = job.request.slo
        load = self._loads[job.request.base_model]
        if job.work > COSTLY * load.typical_work > 0:
            return True
        if now - load.shed_at < SHED_MEMORY_SECONDS:
            return True
        others = sum(work for rank, work in load.waiting_work.items() if rank >= slo.priority) - job.work
        return others > OVERLOAD_SHARE * slo.max_wait * load.pace(now)

    def review_at(self, job: Job, when: float) -> None:
        heappush(self._reviews, (when, next(self._numbers), job))

    def due(self, now: float) -> Iterator[Job]:
        """The jobs to review now. They may have left."""
        while self._reviews and self._reviews[0][0] <= now:
            yield heappop(self._reviews)[2]

    def drop_stale(self, jobs: Mapping[Request, Job], now: float) -> None:
        """Jobs that have left hold their prompts, so they are dropped once they are the majority.

        The loads of models that have had no job lately go too.
        """
        if len(self._reviews) > 2 * len(jobs):
            self._reviews = [review for review in self._reviews if jobs.get(review[2].request) is review[2]]
            heapify(self._reviews)
        for model, load in list(self._loads.items()):
            is_recent = now - max(load.sent_at, load.shed_at) < SHED_MEMORY_SECONDS
            if not (is_recent or sum(load.waiting_work.values()) > 1e-6):
                del self._loads[model]
