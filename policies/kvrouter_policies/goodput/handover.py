"""Where a request is decoded, once the place of its prefill is settled."""

from math import inf

from kvrouter import Request, Send, Worker
from kvrouter_policies.goodput.costs import MAX_WEIGHED, output_tokens
from kvrouter_policies.goodput.gate import FULL_SHARE
from kvrouter_policies.goodput.room import lack_of_room
from kvrouter_policies.goodput.streams import hopeless_below

# Of the time that the request allows for a step: the longest step of a worker that gathers answers.
GATHERED_SHARE = 0.4


def send(request: Request, worker: Worker, typical_prefill: float) -> Send | None:
    """None while it needs a decoder and none has room."""
    if worker not in request.prefillers:
        return Send(request, worker)
    steps = {
        decoder: decoder.step_seconds(request)
        for decoder in request.shortlist(request.decoders, MAX_WEIGHED)
        if decoder is not worker and not lack_of_room(decoder, request) and not decoder.pinned_tokens
    }
    if worker not in request.decoders:
        decoder = _fastest(request, steps, worker)
        return Send(request, decoder, worker) if decoder else None
    if not request.workers:
        lightest = min(steps, key=lambda decoder: steps[decoder], default=worker)
        return Send(request, _gatherer(request, steps, worker) or lightest, worker)
    # Slices protect a mean TPOT as well as a split does, and leave one copy of the KV instead of two.
    if request.slo.itl or request.warmable_tokens < request.prompt_tokens:
        decoder = _gatherer(request, steps, worker)
        # A stream that stayed would suffer the stalls of the prefills to come.
        stall = typical_prefill - _longest_step(request, worker)
        if decoder and decoder.transfer_seconds(request, worker) < stall:
            return Send(request, decoder, worker)
    return Send(request, worker, worker)  # it may be among the decoders, and not the `workers`


def _longest_step(request: Request, worker: Worker) -> float:
    """That the request's targets allow there. A target that no load could meet does not count."""
    floor = hopeless_below(worker.step_seconds(), worker.step_seconds(mixed=True))
    limits = ((request.slo.tpot or inf) * worker.tokens_per_step, request.slo.itl or inf)
    return min((limit for limit in limits if limit > floor), default=inf)


def _fastest(request: Request, steps: dict[Worker, float], prefiller: Worker) -> Worker | None:
    """The decoder that would end the answer first, among those that are not full."""

    def seconds(decoder: Worker) -> float:
        answer_steps = output_tokens(request, prefiller) / decoder.tokens_per_step
        return answer_steps * steps[decoder] + decoder.transfer_seconds(request, prefiller)

    fit = [
        decoder
        for decoder, step in steps.items()
        if step <= FULL_SHARE * _longest_step(request, decoder) or not decoder.in_flight
    ]
    return min(fit, key=seconds, default=None)


def _gatherer(request: Request, steps: dict[Worker, float], worker: Worker) -> Worker | None:
    """Answers go to the workers that have the most. The others run dry, and prefill at full speed."""
    busier = [
        each
        for each, step in steps.items()
        if each.decoding > worker.decoding and step <= GATHERED_SHARE * _longest_step(request, each)
    ]
    return max(busier, key=lambda each: (each.node == worker.node, each.decoding), default=None)
