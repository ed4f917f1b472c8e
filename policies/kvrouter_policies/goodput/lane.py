"""The requests that are meant for one worker, in the order in which it should get them."""

from bisect import insort
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter

from kvrouter import Request, Worker

HEADROOM = 0.25
COST_RANK = 10.0
SIZE_RANK = 0.0
ROOM_WAIT = 2.0


@dataclass(slots=True, eq=False)
class Job:
    request: Request
    deadline: float
    tokens: int
    workers: tuple[Worker, ...] = ()  # that may prefill it
    # Seconds of prefill left, by worker, and the least of them.
    costs: dict[Worker, float] = field(default_factory=dict)
    cost: float = 0.0
    costed_at: float = -inf
    sliced_at: float = -inf
    late: bool = False
    rank: tuple[bool, int, float] = (False, 0, 0.0)

    def set_rank(self, late: bool) -> None:
        weight = self.cost + SIZE_RANK * self.tokens
        self.late = late
        self.rank = late, -self.request.slo.priority, weight if late else self.deadline + COST_RANK * weight


def admission_seconds(request: Request, worker: Worker) -> float:
    """The wait for a running slot or for KV memory, which both free up as answers end."""
    wait, lacking = worker.slot_wait_seconds(), request.prompt_tokens - worker.free_kv_tokens
    if lacking > 0 and worker.in_flight:
        endings = lacking / max(request.prompt_tokens, 1)
        wait = max(wait, endings / worker.in_flight * worker.mean_output_tokens * worker.step_seconds())
    return wait


def room(worker: Worker) -> float:
    """KV memory that is free, less some for its answers to grow into."""
    return worker.free_kv_tokens - HEADROOM * worker.mean_output_tokens * worker.decoding


def has_room(worker: Worker, tokens: int) -> bool:
    return not worker.in_flight or (tokens <= room(worker) and not worker.slot_wait_seconds())


class Lane:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.jobs: list[Job] = []
        self.slicing: Job | None = None  # its slice is on the worker now
        self.asleep_until = 0.0

    def measure(self) -> None:
        worker = self.worker
        self.backlog, self.in_flight = worker.backlog_seconds(), worker.in_flight
        self.step, self._decoding = worker.step_seconds(), worker.decoding
        self.output, self._room = worker.mean_output_tokens, room(worker)
        self._slot_wait, self._size = worker.slot_wait_seconds(), worker.kv_tokens

    def add(self, job: Job) -> None:
        insort(self.jobs, job, key=attrgetter("rank"))
        if self.jobs[0] is job:
            self.asleep_until = 0.0

    def seconds_to_finish(self, job: Job, cost: float) -> float:
        """Until its first token, if it joined this lane."""
        ahead, lacking, worker = self.backlog, job.tokens - self._room, self.worker
        if (other := self.slicing) and other.rank <= job.rank:
            ahead += other.costs[worker]
        for other in self.jobs:
            if other.rank > job.rank:
                break
            ahead += other.costs[worker]
            lacking += other.tokens
        # Prefill gets only the time that the streams can spare.
        tpot = job.request.slo.tpot
        share = max(1 - self.step / tpot, 0.1) if tpot and self._decoding else 1.0
        wait = max(ahead / share, self._slot_wait)
        if lacking > 0 and self.in_flight:
            wait = max(wait, lacking / self._size * self.output * ROOM_WAIT * self.step)
        return wait + cost / share + 2 * self.step
