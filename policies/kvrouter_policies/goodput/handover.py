"""Where a request is decoded, once the place of its prefill is settled."""

from math import inf

from kvrouter import Request, Send, Worker
from kvrouter_policies.goodput.lane import has_room

# A decoder is filled until its steps take this share of the request's target, and then the next is opened.
PACKED_SHARE = 0.6
FULL_SHARE = 0.9


def send(request: Request, worker: Worker, typical_prefill: float) -> Send | None:
    """None while it needs a decoder and none has room."""
    if worker not in request.prefillers:
        return Send(request, worker)
    gap = min(request.slo.tpot or inf, request.slo.itl or inf)
    steps = {
        decoder: decoder.step_seconds(request)
        for decoder in request.decoders
        if decoder is not worker and has_room(decoder, request.prompt_tokens) and not decoder.pinned_tokens
    }
    if worker not in request.decoders:
        fit = [decoder for decoder, step in steps.items() if step <= FULL_SHARE * gap or not decoder.in_flight]
        output = worker.mean_output_tokens
        best = min(fit, key=lambda each: output * steps[each] + each.transfer_seconds(request, worker), default=None)
        return Send(request, best, worker) if best else None
    # It can do either. While prefills are too long to hide between two tokens, answers are gathered on the
    # workers that have the most. The others run out of streams, and then prefill at full speed.
    stall = typical_prefill if request.workers else inf
    busier = [
        decoder
        for decoder, step in steps.items()
        if step <= PACKED_SHARE * gap
        and decoder.decoding > worker.decoding
        and gap + decoder.transfer_seconds(request, worker) <= stall
    ]
    if busier:
        return Send(request, max(busier, key=lambda decoder: decoder.decoding), worker)
    forced = min(steps, key=steps.__getitem__, default=worker)
    return Send(request, worker if request.workers else forced, worker)
