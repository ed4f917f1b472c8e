"""The jobs that are in no lane yet, in order. Nothing here takes longer because many wait."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from operator import attrgetter

from kvrouter import Worker
from kvrouter_policies.goodput.job import Job, Urgency

# Jobs in lanes, for each worker.
MAX_PLANNED = 16
MAX_PLANNED_LATE = 2

_RANK = attrgetter("rank")


class Queue:
    """Jobs of one priority, urgency and kind. Only the first few are in lanes."""

    def __init__(self, first: Job) -> None:
        self.jobs: list[Job] = []
        self.rank = first.rank[:2]
        self.workers = first.workers
        self.planned = 0
        self.last_planned = first.rank
        self._planned_each = MAX_PLANNED_LATE if first.rank[1] is Urgency.LATE else MAX_PLANNED

    @property
    def has_next(self) -> bool:
        """Whether its first job should join a lane."""
        if not self.jobs:
            return False
        most = self._planned_each * max(map(len, self.workers))
        return self.planned < most or self.jobs[0].rank < self.last_planned


class Backlog:
    def __init__(self) -> None:
        self._queues: dict[Hashable, Queue] = {}
        self._homes: dict[Job, Queue] = {}  # of the jobs that are in no lane
        self._planned: dict[Job, Queue] = {}

    def add(self, job: Job) -> None:
        """Its rank must not change until it is removed or taken."""
        queue = self._queue_for(job)
        insort(queue.jobs, job, key=_RANK)
        self._homes[job] = queue

    def has(self, job: Job) -> bool:
        return job in self._homes

    def workers(self) -> Iterator[Worker]:
        """Those that some job may have. A worker may come more than once."""
        for queue in self._queues.values():
            for group in queue.workers:
                yield from group

    def remove(self, job: Job) -> None:
        if queue := self._planned.pop(job, None):
            queue.planned -= 1
        elif queue := self._homes.pop(job, None):
            first_of_rank = bisect_left(queue.jobs, job.rank, key=_RANK)
            del queue.jobs[queue.jobs.index(job, first_of_rank)]

    def take_next(self) -> Job | None:
        """The most urgent job for which the lanes have room."""
        ready = [queue for queue in self._queues.values() if queue.has_next]
        if not ready:
            return None
        job = min(ready, key=_RANK).jobs.pop(0)
        del self._homes[job]
        return job

    def count_planned(self, job: Job) -> None:
        queue = self._queue_for(job)
        if not queue.planned or job.rank > queue.last_planned:
            queue.last_planned = job.rank
        queue.workers = job.workers
        queue.planned += 1
        self._planned[job] = queue

    def drop_empty(self) -> None:
        self._queues = {kind: queue for kind, queue in self._queues.items() if queue.jobs or queue.planned}

    def _queue_for(self, job: Job) -> Queue:
        kind = (job.rank[:2], job.kind)
        if kind not in self._queues:
            self._queues[kind] = Queue(job)
        return self._queues[kind]
