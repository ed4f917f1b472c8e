"""One simulated request, from the router's queue through its legs: what `kvrouter.dispatch` does live."""

from collections.abc import Callable
from functools import partial
from typing import cast

from kvrouter.blocks import TOKEN_BYTES
from kvrouter.scheduling import queue
from kvrouter.scheduling.queue import Placement, Plan, QueuedRequest, Scheduler
from kvrouter_loadtest.engine import Pull, Sequence, VirtualClock
from kvrouter_loadtest.measures import Outcome
from kvrouter_loadtest.simulator.fleet import Network
from kvrouter_loadtest.simulator.worker import SimulatedWorker

# From the router's decision until the engine has the request: HTTP, parsing and block hashes. An estimate.
CALL_SECONDS = 2e-3
CALL_SECONDS_PER_TOKEN = 2.5e-7


class Exchange:
    def __init__(
        self,
        queued: QueuedRequest,
        answer: bytes,
        scheduler: Scheduler,
        network: Network,
        clock: VirtualClock,
        on_end: Callable[[Outcome], object],
    ) -> None:
        self._queued, self._answer, self._on_end = queued, answer, on_end
        self._scheduler, self._network, self._clock = scheduler, network, clock
        self._cached_tokens: int | None = None
        scheduler.submit(queued, self._decided)

    def _decided(self, plan: queue.Outcome) -> None:
        if not isinstance(plan, Plan):
            self._on_end(
                Outcome(self._queued.arrival, prompt_tokens=self._queued.prompt_tokens, error="HTTP 429")
            )
        elif plan.prefill:
            length = plan.prefill.flight.prompt_tokens
            tokens = self._queued.prompt.tokens[: length * TOKEN_BYTES] + self._answer[:TOKEN_BYTES]
            prefilled = partial(self._prefilled, plan)
            self._send(plan.prefill, Sequence(tokens, length, keep_kv=bool(plan.answer), on_finish=prefilled))
        else:
            self._send_answer(plan, None)

    def _send(self, leg: Placement, sequence: Sequence) -> None:
        worker = _worker(leg)
        worker.catch_up()
        # The engine's hashes are only labels, so the router's keys can spare it most of its hashing.
        sequence.hashes = leg.flight.prompt.keys(worker.cache.state.model, worker.cache.state.block_size)
        delay = CALL_SECONDS + CALL_SECONDS_PER_TOKEN * sequence.prompt_length
        self._clock.call_at(self._clock.now + delay, partial(worker.engine.submit, sequence))

    def _prefilled(self, plan: Plan, sequence: Sequence) -> None:
        assert plan.prefill
        prefiller = _worker(plan.prefill)
        prefiller.catch_up()
        self._note_hit(sequence)
        self._scheduler.prefilled(plan)
        if plan.answer and sequence.pin:
            link = self._network.link(prefiller.number, _worker(plan.answer).number)
            self._send_answer(plan, Pull(sequence.pin, link))
        else:
            self._scheduler.release(self._queued)
            self._scheduler.submit(self._queued, self._decided)

    def _send_answer(self, plan: Plan, pull: Pull | None) -> None:
        assert plan.answer
        prompt = self._queued.prompt
        sequence = Sequence(prompt.tokens + self._answer, prompt.length, pull=pull)
        sequence.on_finish = partial(self._finished, plan.answer)
        if self._queued.streamed:
            sequence.on_first_token = partial(self._first_token, plan.answer)
        self._send(plan.answer, sequence)

    def _first_token(self, leg: Placement, sequence: Sequence) -> None:
        worker = _worker(leg)
        worker.catch_up()
        worker.streams[leg.flight] = sequence
        self._scheduler.progress(leg, 1)

    def _finished(self, leg: Placement, sequence: Sequence) -> None:
        worker, queued, times = _worker(leg), self._queued, sequence.token_times
        worker.catch_up()
        seen = leg.flight.generated_tokens if worker.streams.pop(leg.flight, None) else 0
        self._scheduler.progress(leg, len(times) - seen)
        self._scheduler.release(queued, completed=True)
        self._note_hit(sequence)
        self._on_end(
            Outcome(queued.arrival, times, queued.prompt_tokens, self._cached_tokens or 0, len(times))
        )

    def _note_hit(self, sequence: Sequence) -> None:
        """Later legs hit what the first one computed."""
        if self._cached_tokens is None:
            self._cached_tokens = sequence.cached_tokens


def _worker(leg: Placement) -> SimulatedWorker:
    return cast(SimulatedWorker, leg.worker)
