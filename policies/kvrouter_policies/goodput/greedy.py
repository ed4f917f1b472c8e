"""Without an SLO: at once, to the worker or the pair with the least predicted cost in seconds."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from math import inf
from operator import attrgetter
from weakref import WeakKeyDictionary

from msgspec import Struct

from kvrouter import Copy, Request, Send, Worker
from kvrouter_policies.goodput.copying import best_source, seconds_with_copy
from kvrouter_policies.goodput.costs import MAX_WEIGHED, PREFILL_HARM, output_tokens
from kvrouter_policies.goodput.spill import Spill

# A prefill stalls each running stream too, which matters less than a wait for the first token.
STALL_HARM = 0.3
# Times the prefill that a hit saves.
HIT_BONUS = 2.0
# Of the nodes that could prefill.
MAX_NODES = 4


class Option(Struct):
    worker: Worker
    prefiller: Worker | None
    seconds: float  # until its first token, plus what other requests lose
    tpot: float
    wait: float = 0.0  # of those seconds
    prefill: float = 0.0


class Greedy:
    def __init__(self) -> None:
        self._turns = count()
        self._last_turn: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()
        self._spill = Spill()

    def place(self, request: Request, now: float) -> Send | Copy:
        workers = request.shortlist(request.workers, MAX_WEIGHED)
        options = [_prefill(request, worker, _tpot(request, worker)) for worker in workers]
        if request.prefillers:
            options += self._splits(request)
        best = self._best(options, request)
        if best.wait:
            best = self._avoid_queue(best, options, now)
        else:
            self._spill.reset(best.worker)
        self._last_turn[best.worker] = next(self._turns)
        if best.prefiller:
            self._last_turn[best.prefiller] = next(self._turns)
        if source := best_source(request):
            worker = best.prefiller or best.worker
            if seconds_with_copy(request, worker, source) < inf:
                return Copy(request, worker, source)
        return Send(request, best.worker, best.prefiller)

    def _avoid_queue(self, best: Option, options: list[Option], now: float) -> Option:
        self._spill.count_wait(best.worker, best.wait, now)
        free = [option for option in options if not (option.wait or option.prefiller)]
        other = min(free, key=attrgetter("seconds"), default=None)
        if other is None or other.prefill <= best.prefill:
            return best
        extra = other.prefill - best.prefill
        # No request queues behind a prefill on an idle worker, so there only its own time counts.
        is_sooner = not other.worker.in_flight and best.wait > extra * (1 + other.worker.prediction_error)
        if not (is_sooner or self._spill.is_worth(best.worker, extra, now)):
            return best
        self._spill.reset(best.worker)
        return other

    def _splits(self, request: Request) -> Iterator[Option]:
        """A transfer costs much the same from anywhere on one node, so each node's best prefiller will do."""
        by_node: dict[str, list[Option]] = {}
        for worker in request.shortlist(request.prefillers, MAX_WEIGHED):
            by_node.setdefault(worker.node, []).append(_prefill(request, worker, 0.0))
        prefills = [self._best(options, request) for options in by_node.values()]
        decoders = request.shortlist(request.decoders, MAX_WEIGHED)
        for prefill in sorted(prefills, key=attrgetter("seconds"))[:MAX_NODES]:
            others = [each for each in decoders if each is not prefill.worker] or decoders
            # The prefill is added afterwards, or it would drown the transfers in the tie.
            best = self._best([_handover(request, prefill.worker, decoder) for decoder in others], request)
            best.seconds += prefill.seconds
            yield best

    def _best(self, options: list[Option], request: Request) -> Option:
        if len(options) == 1:
            return options[0]
        worker = options[0].worker
        error = worker.prediction_error
        # Only what differs counts. Decode time that every option has would drown the rest in the tie.
        output = output_tokens(request, worker)
        fastest = min([option.tpot for option in options])
        costs = [option.seconds + output * (option.tpot - fastest) for option in options]
        least = min(costs)
        cheapest = options[costs.index(least)]
        if least == inf:
            return cheapest  # every pair has failed
        tie = least * error
        # A hit is a fact. It is given up only for a difference beyond the model's error.
        doubt = error * (least + output * fastest)
        close = [
            option
            for option, cost in zip(options, costs, strict=True)
            if cost <= least + tie
            or (cost - least <= doubt and _hit_is_worth(option, cheapest, cost - least, request))
        ]
        if len(close) == 1:
            return close[0]
        return min(close, key=partial(self._preference, request))

    def _preference(self, request: Request, option: Option) -> tuple[int, int, int]:
        """Taking turns spreads new prefixes over all the caches of an idle fleet."""
        return -_hit(option, request), option.worker.in_flight, self._last_turn.get(option.worker, -1)


def _hit(option: Option, request: Request) -> int:
    """A token on the GPU counts twice as much as one in an offload tier."""
    hit = (option.prefiller or option.worker).hit(request)
    return hit.total + hit.gpu


def _hit_is_worth(option: Option, cheapest: Option, seconds: float, request: Request) -> bool:
    """More load is a fact too. Against it a hit has a limited bonus, or a short one would draw a crowd."""
    is_busier = option.worker.in_flight > cheapest.worker.in_flight
    if is_busier and seconds > HIT_BONUS * (cheapest.prefill - option.prefill):
        return False
    return _hit(option, request) > _hit(cheapest, request)


def _tpot(request: Request, worker: Worker) -> float:
    return worker.step_seconds(request) / worker.tokens_per_step


def _admission_seconds(request: Request, worker: Worker) -> float:
    """The wait for a running slot or for KV memory, which both free up as answers end."""
    wait = worker.slot_wait_seconds()
    lacking = request.prompt_tokens - worker.free_kv_tokens
    if lacking > 0 and worker.in_flight:
        lacking -= worker.shared_tokens(request)
        steps = worker.mean_output_tokens / worker.tokens_per_step
        wait = max(wait, lacking / worker.kv_tokens * steps * worker.step_seconds())
    return wait


def _prefill(request: Request, worker: Worker, tpot: float) -> Option:
    wait = max(worker.backlog_seconds() + worker.overdue_seconds(), _admission_seconds(request, worker))
    weight = 1 + PREFILL_HARM + STALL_HARM * worker.decoding
    prefill = worker.prefill_seconds(request)
    return Option(worker, None, wait + prefill * weight, tpot, wait, prefill)


def _handover(request: Request, prefiller: Worker, decoder: Worker) -> Option:
    seconds = decoder.transfer_seconds(request, prefiller) + _admission_seconds(request, decoder)
    return Option(decoder, prefiller, seconds, _tpot(request, decoder))
