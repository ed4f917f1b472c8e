"""Checks a policy's decision, and turns it into a plan that holds its load. No I/O."""

from collections.abc import Sequence

from kvrouter.blocks import Prompt
from kvrouter.fleet.flight import Leg
from kvrouter.fleet.worker import Worker
from kvrouter.scheduling import contract
from kvrouter.scheduling.contract import Copy, Send, Warm
from kvrouter.scheduling.plans import Placement, Plan, PrefixCopy, Slice, Split, TierCopy, Whole
from kvrouter.scheduling.request import QueuedRequest


def open_plan(request: QueuedRequest, decision: Send | Warm | Copy) -> Plan:
    """Raises ValueError, and takes no load, if the decision breaks the contract."""
    if isinstance(decision, Warm):
        return _slice(request, decision)
    if isinstance(decision, Copy):
        return _copy(request, decision)
    if decision.prefiller is None:
        return _whole(request, _among(decision.worker, request.workers))
    if decision.prefiller is decision.worker:
        return _whole(request, _among(decision.worker, (*request.workers, *request.decoders)))
    prefiller = _among(decision.prefiller, request.prefillers)
    decoder = _among(decision.worker, request.decoders)
    if not decoder.may_read(request, prefiller):
        return _whole(request, decoder)
    answer = _place(request, decoder, Leg.DECODE, request.prompt)
    decoder.transfers.expect(answer.flight, prefiller.transfers)
    decoder.counters.transfers[prefiller.name] += 1
    return Split(answer, _place(request, prefiller, Leg.PREFILL, request.prompt))


def close_plan(plan: Plan, completed: bool) -> None:
    if isinstance(plan, Split):
        plan.prefill.worker.transfers.readers.discard(plan.answer.flight)
    if plan.prefill:
        plan.prefill.worker.close(plan.prefill.flight, completed)
    if plan.answer:
        plan.answer.worker.close(plan.answer.flight, completed)


def _whole(request: QueuedRequest, worker: Worker) -> Whole:
    return Whole(_place(request, worker, Leg.WHOLE, request.prompt))


def _slice(request: QueuedRequest, warm: Warm) -> Slice:
    worker = _among(warm.worker, (*request.workers, *request.prefillers, *request.decoders))
    if not 0 < warm.tokens <= request.warmable_tokens:
        raise ValueError(f"cannot warm {warm.tokens} of {request.warmable_tokens} known tokens")
    tokens = warm.tokens
    if worker.cache.needs_checkpoints and tokens < request.warmable_tokens:
        tokens += 1  # the engine keeps its checkpoint before a prompt's last token
    return Slice(_place(request, worker, Leg.PREFILL, request.prompt.prefix(tokens)))


def _copy(request: QueuedRequest, copy: Copy) -> PrefixCopy | Slice:
    source = _among(copy.source, request.sources)
    worker = _among(copy.worker, (*request.workers, *request.prefillers, *request.decoders))
    tokens = source.copyable_tokens(request)
    if source is worker or not tokens:
        raise ValueError(f"{source!r} has nothing to copy to {worker!r}")
    request.copied = True
    # The engine always computes a prompt's last token, so one more keeps the last block a hit.
    prefix = request.prompt.prefix(tokens + 1)
    if worker.shares_tier and source.shares_tier:
        load = worker.open(
            request, prefix, Leg.PREFILL, streamed=request.streamed, timed=True, from_peer=True
        )
        return TierCopy(Placement(worker, load), source)
    if not (worker.can_handshake_with(source) and worker.may_read(request, source)):
        return Slice(_place(request, worker, Leg.PREFILL, prefix))
    # Its one token shows when it comes, whether or not the client's answer is streamed.
    read = worker.open(request, prefix, Leg.DECODE, streamed=True, timed=True)
    worker.transfers.expect(read, source.transfers)
    return PrefixCopy(Placement(worker, read), _place(request, source, Leg.PREFILL, prefix))


def _among(chosen: contract.Worker, candidates: Sequence[Worker]) -> Worker:
    if not isinstance(chosen, Worker) or chosen not in candidates:
        raise ValueError(f"{chosen!r} is not a candidate for this leg")
    return chosen


def _place(request: QueuedRequest, worker: Worker, leg: Leg, prompt: Prompt) -> Placement:
    flight = worker.open(request, prompt, leg, streamed=request.streamed, timed=request.plain)
    return Placement(worker, flight)
