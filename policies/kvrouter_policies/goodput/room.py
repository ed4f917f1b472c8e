"""Whether a worker has a slot and KV memory for one more request."""

from kvrouter import Request, Worker
from kvrouter_policies.goodput.costs import turnover
from kvrouter_policies.goodput.reasons import Reason


def free_tokens(worker: Worker) -> float:
    """By the time that a request sent now would be admitted."""
    return worker.free_kv_tokens + turnover(worker) * worker.kv_tokens


def lack_of_room(worker: Worker, request: Request, reserve: float = 0.0) -> Reason | None:
    if not (worker.in_flight and request.generates):
        return None
    # Beside other clients' queue, a request that is held only loses its turn.
    if worker.foreign_backlog_seconds():
        return None
    if slots := worker.slots:
        # One or more wait on the worker. That keeps it full, and shows whether the limit still holds.
        allowed = slots * (1 - reserve) if reserve else slots * (1 + turnover(worker))
        if worker.in_flight >= allowed:
            return Reason.SLOT
    tokens = request.prompt_tokens
    if not request.warmable_tokens:
        tokens = min(tokens, worker.kv_tokens // 4)  # it may be a batch, whose prompts take turns
    lacking = tokens + reserve * worker.kv_tokens - free_tokens(worker)
    if lacking > 0 and lacking > worker.shared_tokens(request):
        return Reason.MEMORY
    return None
