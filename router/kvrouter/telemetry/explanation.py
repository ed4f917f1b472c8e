"""What each worker would cost a request, as the policy is told it."""

import math

from msgspec import Struct

from kvrouter.fleet.worker import Worker
from kvrouter.scheduling.request import QueuedRequest

MAX_CANDIDATES = 16


class Candidate(Struct, gc=False):
    worker: str
    role: str
    cached_tokens: int
    backlog_seconds: float
    prefill_seconds: float
    step_seconds: float
    transfer_seconds: float | None  # from the nearest prefiller
    in_flight: int
    free_kv_tokens: int


def candidates(queued: QueuedRequest, *chosen: object) -> list[Candidate]:
    """Of a large fleet, the chosen workers and a sample."""
    everyone = tuple(dict.fromkeys((*queued.workers, *queued.prefillers, *queued.decoders)))
    shown = dict.fromkeys(queued.shortlist(everyone, MAX_CANDIDATES))
    shown |= dict.fromkeys(worker for worker in chosen if worker in everyone)
    prefillers = [worker for worker in shown if worker in queued.prefillers]
    return [_candidate(queued, worker, prefillers) for worker in shown]


def _candidate(queued: QueuedRequest, worker: Worker, prefillers: list[Worker]) -> Candidate:
    transfers = []
    if worker in queued.decoders:
        transfers = [worker.transfer_seconds(queued, each) for each in prefillers if each is not worker]
    return Candidate(
        worker.name,
        worker.role,
        worker.cached_tokens(queued),
        worker.backlog_seconds(),
        worker.prefill_seconds(queued),
        worker.step_seconds(queued),
        min(filter(math.isfinite, transfers), default=None),
        worker.in_flight,
        worker.free_kv_tokens,
    )
