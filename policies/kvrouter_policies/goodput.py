"""The default policy: the worker, or the pair, with the least predicted cost in seconds."""

from collections.abc import Iterator, Sequence
from itertools import count
from weakref import WeakKeyDictionary

from msgspec import Struct

from kvrouter import Decision, Policy, Request, Send, Worker

# A second of prefill also delays the requests that will queue behind it, and evicts others' blocks.
PREFILL_HARM = 3.0
# Keeps a noisy model from calling everything a tie.
MAX_TIE = 0.1


class Option(Struct):
    worker: Worker
    prefiller: Worker | None
    ttft: float
    tpot: float
    harm: float  # seconds that other requests lose


class Goodput(Policy):
    def __init__(self) -> None:
        self._turns = count()
        self._last_turn: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()

    def schedule(self, waiting: Sequence[Request], now: float) -> Iterator[Decision]:
        for request in waiting:
            options = [_whole(request, worker) for worker in request.workers]
            if request.prefillers:
                # A transfer costs the same from any prefiller, so the best one is best for every decoder.
                prefill = self._best(
                    [_prefill(request, worker) for worker in request.prefillers], request, now
                )
                options += [_split(request, prefill, decoder) for decoder in request.decoders]
            best = self._best(options, request, now)
            for worker in filter(None, (best.worker, best.prefiller)):
                self._last_turn[worker] = next(self._turns)
            yield Send(request, best.worker, best.prefiller)

    def _best(self, options: list[Option], request: Request, now: float) -> Option:
        if len(options) == 1:
            return options[0]
        options = [option for option in options if _meets_slo(option, request, now)] or options
        worker = options[0].worker
        output = min(request.max_tokens or worker.mean_output_tokens, worker.mean_output_tokens)
        # Only what differs counts. Decode time that every option has would drown a cache hit in the tie.
        fastest = min(option.tpot for option in options)
        costs = [option.ttft + option.harm + output * (option.tpot - fastest) for option in options]
        limit = min(costs) * (1 + min(worker.error, MAX_TIE))
        tied = [option for option, cost in zip(options, costs, strict=True) if cost <= limit]
        if len(tied) == 1:
            return tied[0]
        # Taking turns spreads new prefixes over all the caches of an idle fleet.
        return min(
            tied,
            key=lambda option: (
                option.worker.in_flight,
                -option.worker.cached_tokens(request),
                self._last_turn.get(option.worker, -1),
            ),
        )


def _meets_slo(option: Option, request: Request, now: float) -> bool:
    slo = request.slo
    return (slo.ttft is None or now + option.ttft <= request.arrival + slo.ttft) and (
        slo.tpot is None or option.tpot <= slo.tpot
    )


def _admission_seconds(request: Request, worker: Worker) -> float:
    """The wait for a running slot or for KV memory, which both free up as answers end."""
    wait, lacking = worker.slot_wait_seconds(), request.prompt_tokens - worker.free_kv_tokens
    if lacking > 0 and worker.in_flight:
        endings = lacking / max(request.prompt_tokens, 1)
        wait = max(wait, endings / worker.in_flight * worker.mean_output_tokens * worker.step_seconds())
    return wait


def _prefill(request: Request, worker: Worker, tpot: float = 0.0) -> Option:
    seconds = worker.prefill_seconds(request)
    ttft = max(worker.backlog_seconds(), _admission_seconds(request, worker)) + seconds
    # Every stream that is running there stalls for as long.
    return Option(worker, None, ttft, tpot, seconds * (PREFILL_HARM + worker.decoding))


def _whole(request: Request, worker: Worker) -> Option:
    return _prefill(request, worker, worker.step_seconds(request))


def _split(request: Request, prefill: Option, decoder: Worker) -> Option:
    handover = decoder.transfer_seconds(request, prefill.worker) + _admission_seconds(request, decoder)
    return Option(
        decoder, prefill.worker, prefill.ttft + handover, decoder.step_seconds(request), prefill.harm
    )
