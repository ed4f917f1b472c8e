"""What each worker would cost a request, as the policy is told it."""

import math

from msgspec import Struct

from kvrouter.fleet.worker import Worker
from kvrouter.scheduling.queue import Ticket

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


def candidates(ticket: Ticket, *chosen: object) -> list[Candidate]:
    """Of a large fleet, the chosen workers and a sample."""
    everyone = tuple(dict.fromkeys((*ticket.workers, *ticket.prefillers, *ticket.decoders)))
    shown = dict.fromkeys(
        [*ticket.shortlist(everyone, MAX_CANDIDATES), *(each for each in chosen if each in everyone)]
    )
    prefillers = [worker for worker in shown if worker in ticket.prefillers]
    return [_candidate(ticket, worker, prefillers if worker in ticket.decoders else []) for worker in shown]


def _candidate(ticket: Ticket, worker: Worker, prefillers: list[Worker]) -> Candidate:
    transfers = (worker.transfer_seconds(ticket, each) for each in prefillers if each is not worker)
    return Candidate(
        worker.name,
        worker.role,
        worker.cached_tokens(ticket),
        worker.backlog_seconds(),
        worker.prefill_seconds(ticket),
        worker.step_seconds(ticket),
        min(filter(math.isfinite, transfers), default=None),
        worker.in_flight,
        worker.free_kv_tokens,
    )
