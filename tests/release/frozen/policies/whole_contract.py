"""A policy that holds, warms and refuses, and uses every name of the contract."""

import enum
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from kvrouter import SLO, Claim, Decision, Flight, Policy, Refuse, Request, Send, Warm, Worker


class Order(enum.Enum):
    OLDEST = "oldest"
    NEWEST = "newest"


def describe_slo(slo: SLO) -> dict:
    return {name: getattr(slo, name) for name in ("ttft", "tpot", "itl", "priority", "max_wait")}


def describe_request(request: Request) -> dict:
    return {
        "model": request.model,
        "arrival": request.arrival,
        "slo": describe_slo(request.slo),
        "prompt_tokens": request.prompt_tokens,
        "max_tokens": request.max_tokens,
        "streamed": request.streamed,
        "session": request.session,
        "workers": len(request.workers),
        "prefillers": len(request.prefillers),
        "decoders": len(request.decoders),
        "warmable_tokens": request.warmable_tokens,
    }


def describe_flight(flight: Flight) -> dict:
    return {
        "prompt_tokens": flight.request.prompt_tokens,
        "leg": flight.leg,
        "new_tokens": flight.new_tokens,
        "first_token_at": flight.first_token_at,
        "generated_tokens": flight.generated_tokens,
    }


def describe_worker(worker: Worker, request: Request) -> dict:
    return {
        "name": worker.name,
        "node": worker.node,
        "flights": [describe_flight(flight) for flight in worker.flights],
        "claims": [(claim.request.prompt_tokens, claim.seconds, claim.late) for claim in worker.claims],
        "in_flight": worker.in_flight,
        "decoding": worker.decoding,
        "kv_tokens": worker.kv_tokens,
        "free_kv_tokens": worker.free_kv_tokens,
        "pinned_tokens": worker.pinned_tokens,
        "mean_output_tokens": worker.mean_output_tokens,
        "short_output_tokens": worker.short_output_tokens,
        "prediction_error": worker.prediction_error,
        "cached_tokens": worker.cached_tokens(request),
        "backlog_seconds": worker.backlog_seconds(),
        "slot_wait_seconds": worker.slot_wait_seconds(),
        "prefill_seconds": worker.prefill_seconds(request),
        "chunk_seconds": worker.chunk_seconds(request),
        "prefix_within": worker.prefix_within(request, 0.0),
        "step_seconds": worker.step_seconds(),
        "step_seconds_with_it": worker.step_seconds(request),
        "mixed_step_seconds": worker.step_seconds(request, mixed=True),
        "transfer_seconds": [worker.transfer_seconds(request, each) for each in request.prefillers],
    }


class WholeContract(Policy):
    """Gives a worker one prefill at a time, and warms the start of a long prompt first."""

    def __init__(
        self,
        warm_tokens: int = 1024,
        retry_after: float = 7.0,
        split: bool = True,
        label: str = "",
        order: Order = Order.OLDEST,
    ):
        self.warm_tokens = warm_tokens
        self.retry_after = retry_after
        self.split = split
        self.label = label
        self.order = order
        self.seen = WeakKeyDictionary()
        self.warmed = WeakKeyDictionary()
        self.held = {}

    def schedule(self, waiting: Sequence[Request], now: float) -> Iterator[Decision]:
        self.held = {}
        for request in list(waiting if self.order is Order.OLDEST else reversed(waiting)):
            shortlist = request.shortlist(request.workers or request.decoders, 12)
            worker = min(shortlist, key=lambda each: each.prefill_seconds(request))
            self.seen[request] = describe_request(request), describe_worker(worker, request)
            if now - request.arrival > request.slo.max_wait:
                yield Refuse(request)
            elif request.slo.priority < 0:
                yield Refuse(request, retry_after=self.retry_after)
            elif worker in request.decoders and (self.split or not request.workers):
                yield Send(request, worker, prefiller=request.prefillers[0])
            elif any(flight.first_token_at is None for flight in worker.flights):
                claim = Claim(request, worker.prefill_seconds(request), late=False)
                self.held.setdefault(worker, []).append(claim)
            elif request.warmable_tokens > self.warm_tokens and request not in self.warmed:
                self.warmed[request] = True
                yield Warm(request, worker, self.warm_tokens)
            else:
                yield Send(request, worker)

    def claims(self, worker: Worker):
        return self.held.get(worker, ())
