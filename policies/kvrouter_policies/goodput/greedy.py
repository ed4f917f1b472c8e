"""Without an SLO: at once, to the worker or the pair with the least predicted cost in seconds."""

from collections.abc import Iterator
from itertools import count
from operator import attrgetter
from weakref import WeakKeyDictionary

from msgspec import Struct

from kvrouter import Request, Send, Worker

# A second of prefill also delays the requests that will queue behind it, and evicts others' blocks.
PREFILL_HARM = 3.0
# It stalls each running stream too, which matters less than a wait for the first token.
STALL_HARM = 0.3
# Keeps a noisy model from calling everything a tie.
MAX_TIE = 0.1
# Of the workers that could take a leg.
MAX_WEIGHED = 12
# Of the nodes that could prefill.
MAX_NODES = 4


class Option(Struct):
    worker: Worker
    prefiller: Worker | None
    seconds: float  # until its first token, plus what other requests lose
    tpot: float


class Greedy:
    def __init__(self) -> None:
        self._turns = count()
        self._last_turn: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()

    def place(self, request: Request) -> Send:
        workers = request.shortlist(request.workers, MAX_WEIGHED)
        options = [_prefill(request, worker, _tpot(request, worker)) for worker in workers]
        if request.prefillers:
            options += self._splits(request)
        best = self._best(options, request)
        self._last_turn[best.worker] = next(self._turns)
        if best.prefiller:
            self._last_turn[best.prefiller] = next(self._turns)
        return Send(request, best.worker, best.prefiller)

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
        # Only what differs counts. Decode time that every option has would drown a cache hit in the tie.
        output = worker.mean_output_tokens
        fastest = min([option.tpot for option in options])
        costs = [option.seconds + output * (option.tpot - fastest) for option in options]
        limit = min(costs) * (1 + min(worker.prediction_error, MAX_TIE))
        tied = [option for option, cost in zip(options, costs, strict=True) if cost <= limit]
        if len(tied) == 1:
            return tied[0]
        loads = [option.worker.in_flight for option in tied]
        fewest = min(loads)
        tied = [option for option, load in zip(tied, loads, strict=True) if load == fewest]
        if len(tied) == 1:
            return tied[0]

        def cache_then_turn(option: Option) -> tuple[int, int]:
            # Taking turns spreads new prefixes over all the caches of an idle fleet.
            return -option.worker.cached_tokens(request), self._last_turn.get(option.worker, -1)

        return min(tied, key=cache_then_turn)


def _tpot(request: Request, worker: Worker) -> float:
    return worker.step_seconds(request) / worker.tokens_per_step


def _admission_seconds(request: Request, worker: Worker) -> float:
    """The wait for a running slot or for KV memory, which both free up as answers end."""
    wait = worker.slot_wait_seconds()
    lacking = request.prompt_tokens - worker.free_kv_tokens
    if lacking > 0 and worker.in_flight:
        endings = lacking / max(request.prompt_tokens, 1)
        steps = worker.mean_output_tokens / worker.tokens_per_step
        wait = max(wait, endings / worker.in_flight * steps * worker.step_seconds())
    return wait


def _prefill(request: Request, worker: Worker, tpot: float) -> Option:
    wait = max(worker.backlog_seconds(), _admission_seconds(request, worker))
    weight = 1 + PREFILL_HARM + STALL_HARM * worker.decoding
    return Option(worker, None, wait + worker.prefill_seconds(request) * weight, tpot)


def _handover(request: Request, prefiller: Worker, decoder: Worker) -> Option:
    seconds = decoder.transfer_seconds(request, prefiller) + _admission_seconds(request, decoder)
    return Option(decoder, prefiller, seconds, _tpot(request, decoder))
