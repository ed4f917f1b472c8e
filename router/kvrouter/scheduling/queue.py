"""Holds waiting requests, asks the policy about them, and takes and releases their load. No I/O."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any

from msgspec import Struct

from kvrouter.blocks import Prompt
from kvrouter.fleet.entry import Role
from kvrouter.fleet.ledger import Clock, Flight, Leg
from kvrouter.fleet.registry import Registry
from kvrouter.fleet.shortlist import shortlist
from kvrouter.fleet.worker import Worker
from kvrouter.scheduling import contract
from kvrouter.scheduling.contract import SLO, Decision, Policy, Refuse, Send, Warm

log = logging.getLogger("kvrouter.scheduling")

TICK_SECONDS = 0.025
MAX_WAITING = 10_000
MAX_CLAIMS = 64  # on one worker, that other replicas are told of
# After this many in one round, all that wait bypass the policy.
MAX_POLICY_FAILURES = 3
# Of the memory of a worker that also decodes.
MAX_PINNED_SHARE = 0.5


class Placement(Struct):
    worker: Worker
    flight: Flight


class Plan(Struct):
    """`answer` streams to the client, after `prefill` if there is one. A warming plan has no `answer`."""

    answer: Placement | None
    prefill: Placement | None = None

    @property
    def warmed(self) -> bool:
        """Its request is about to wait again, and must not lose its turn before it does."""
        return self.answer is None and self.prefill is not None and self.prefill.flight.generated_tokens > 0


class Unavailable:
    """No worker is left that could serve the request."""


Outcome = Plan | Refuse | Unavailable
_Candidates = tuple[Sequence[Worker], Sequence[Worker], Sequence[Worker]]
_ARRIVAL = attrgetter("arrival")


class QueuedRequest(Struct, eq=False, weakref=True):
    """A request as scheduling knows it: the contract's `Request`, and the router's notes on it."""

    model: str
    prompt: Prompt
    arrival: float
    slo: SLO
    max_tokens: int | None = None
    streamed: bool = False
    # One generated sequence: it can be split or warmed, and its timings can teach the latency model.
    plain: bool = False
    session: int | None = None
    excluded: tuple[Worker, ...] = ()
    journaled: bool = False  # it is a client's, not a call of the router's own
    unsplit: bool = False  # a transfer has failed it
    plan: Plan | None = None
    decided_at: float | None = None  # first
    workers: Sequence[Worker] = ()
    prefillers: Sequence[Worker] = ()
    decoders: Sequence[Worker] = ()
    prompt_tokens: int = 0

    def __post_init__(self) -> None:
        self.prompt_tokens = self.prompt.total_tokens

    @property
    def warmable_tokens(self) -> int:
        return self.prompt.exact if self.plain and not self.prompt.converted else 0

    def shortlist(self, workers: Sequence[Any], size: int) -> Sequence[Any]:
        return shortlist(self.prompt, workers, size) if len(workers) > size else workers


class Scheduler:
    def __init__(self, policy: Policy, registry: Registry, clock: Clock, *, always_split: bool) -> None:
        self.waiting: dict[QueuedRequest, Callable[[Outcome], None]] = {}
        self._policy, self._registry, self._clock = policy, registry, clock
        self._always_split = always_split
        self._fleet_version = registry.version
        self._candidates: dict[tuple[str, bool], _Candidates] = {}  # for this version of the fleet
        self.policy_failures = 0
        self.on_load_change: Callable[[Worker], None] | None = None
        self.before_first_decision: Callable[[QueuedRequest, Decision], None] = lambda queued, decision: None

    def submit(self, queued: QueuedRequest, decided: Callable[[Outcome], None]) -> None:
        """`decided` is called once, now or from a later `run`. It must not call back in."""
        self._follow_fleet()
        if not self.find_candidates(queued):
            decided(Unavailable())
        elif len(self.waiting) >= MAX_WAITING:
            decided(Refuse(queued))
        else:
            self.waiting[queued] = decided
            self._decide()

    def release(self, queued: QueuedRequest, completed: bool = False) -> None:
        """Give up whatever the queued holds: its place in the queue, or its load. Safe at any time."""
        self.waiting.pop(queued, None)
        plan, queued.plan = queued.plan, None
        if plan is not None:
            if prefill := plan.prefill:
                if plan.answer:
                    prefill.worker.readers.discard(plan.answer.flight)
                prefill.worker.close(prefill.flight, completed)
            if plan.answer:
                plan.answer.worker.close(plan.answer.flight, completed)
            if self.on_load_change:
                self._announce(plan)
            if self.waiting and not plan.warmed:
                self.run()

    def _announce(self, plan: Plan) -> None:
        for placement in (plan.prefill, plan.answer):
            if placement and self.on_load_change:
                self.on_load_change(placement.worker)

    def prefilled(self, plan: Plan, skipped: bool = False) -> None:
        """The prefill leg has answered, or will not be sent."""
        assert plan.prefill
        if not skipped:
            self.progress(plan.prefill, 1, decide=False)
        plan.prefill.worker.close(plan.prefill.flight, completed=not skipped)
        if plan.answer:
            plan.answer.flight.timed &= not skipped
            plan.answer.worker.start_transfer(plan.answer.flight)
            self._announce(plan)
            self.run()

    def progress(self, placement: Placement, tokens: int, decide: bool = True) -> None:
        """The leg's answer has grown."""
        worker, flight = placement.worker, placement.flight
        first = flight.first_token_at is None or not flight.streamed
        worker.ledger.progress(flight, tokens)
        worker.outlier.relayed_tokens += tokens
        if first:
            worker.outlier.answered()
            if self.on_load_change:
                self.on_load_change(worker)
            if decide and self.waiting:
                self.run()

    def run(self) -> None:
        """Ask the policy about all that wait. The owner also calls this every TICK_SECONDS while any do."""
        if self.waiting:
            self._follow_fleet()
            self._decide()

    def _decide(self) -> None:
        for _ in range(MAX_POLICY_FAILURES):
            try:
                return self._carry_out(self._policy, self.waiting)
            except Exception:
                self._count_failure()
                # The newest request is the likeliest cause. The others stay with the policy.
                self._carry_out(_LeastLoaded(), list(self.waiting)[-1:])
            if not self.waiting:
                return None
        return self._carry_out(_LeastLoaded(), self.waiting)

    def claims(self, worker: Worker) -> list[tuple[QueuedRequest, float, bool]]:
        try:
            claims = islice(self._policy.claims(worker), MAX_CLAIMS)
            return [
                (c.request, float(c.seconds), bool(c.late))
                for c in claims
                if isinstance(c.request, QueuedRequest)
            ]
        except Exception:
            self._count_failure()
            return []

    def _count_failure(self) -> None:
        """Call while handling the exception."""
        if not self.policy_failures:
            log.exception("The policy failed; whenever it does, the least loaded worker is used")
        self.policy_failures += 1

    def _follow_fleet(self) -> None:
        if self._registry.limited:
            self._registry.review(self._clock())
        if self._fleet_version != self._registry.version:
            self._fleet_version, self._candidates = self._registry.version, {}
            self._renew_candidates()

    def _renew_candidates(self) -> None:
        """Waiting requests that are alike share one search of the fleet."""
        searched: dict[object, _Candidates] = {}
        for queued in list(self.waiting):
            kind = (queued.model, queued.prompt.adapter, queued.plain, queued.unsplit, queued.excluded)
            if kind not in searched:
                searched[kind] = self._candidates_of(queued)
            queued.workers, queued.prefillers, queued.decoders = searched[kind]
            if not any(searched[kind]):
                self.waiting.pop(queued)(Unavailable())

    def find_candidates(self, queued: QueuedRequest) -> bool:
        """Set the queued's workers, prefillers and decoders. False if there are none."""
        if self._fleet_version != self._registry.version:
            self._candidates = {}
        found: _Candidates | None
        if queued.excluded or queued.unsplit or queued.prompt.adapter:
            found = self._candidates_of(queued)
        elif (found := self._candidates.get(kind := (queued.model, queued.plain))) is None:
            found = self._candidates[kind] = self._candidates_of(queued)
        queued.workers, queued.prefillers, queued.decoders = found
        return any(found)

    def _candidates_of(self, queued: QueuedRequest) -> _Candidates:
        model = self._registry.models.get(queued.model) if queued.model else self._registry.any_model
        healthy = model.workers if model else ()
        workers, prefillers, decoders = [], [], []
        for worker in healthy:
            if worker in queued.excluded:
                continue
            if (role := worker.role) is not Role.PREFILL:
                workers.append(worker)
            if role is not Role.COLOCATED:
                if role is not Role.DECODE:
                    prefillers.append(worker)
                if role is not Role.PREFILL:
                    decoders.append(worker)
        spared, adapter = self._registry.spared, queued.prompt.adapter
        if adapter:
            spared = spared | {worker for worker in healthy if not worker.adapters.has_room(adapter)}
        if spared:
            workers, prefillers, decoders = (
                [worker for worker in each if worker not in spared] or each
                for each in (workers, prefillers, decoders)
            )
        sources = tuple(worker for worker in prefillers if worker not in self._registry.cut_off)
        if queued.plain and sources and decoders and not queued.unsplit:
            return () if self._always_split else tuple(workers), sources, tuple(decoders)
        # A prefiller answers only when nothing else is up: a busy decoder must not push its work there.
        if not workers and all(worker.role is Role.PREFILL for worker in healthy):
            workers = prefillers
        return tuple(workers), (), ()

    def _carry_out(self, policy: Policy, requests: Collection[QueuedRequest]) -> None:
        waiting = sorted(requests, key=_ARRIVAL) if len(requests) > 1 else [*requests]
        for decision in policy.schedule(waiting, now := self._clock()):
            queued = decision.request
            if not isinstance(queued, QueuedRequest) or queued not in self.waiting:
                raise ValueError("the decision is for a request that is not waiting")
            outcome: Outcome
            if queued.decided_at is None:
                queued.decided_at = now
                self.before_first_decision(queued, decision)
            if isinstance(decision, Refuse):
                if not 0 <= (decision.retry_after or 0) < math.inf:
                    raise ValueError(f"cannot retry after {decision.retry_after} s")
                outcome = decision
            else:
                outcome = queued.plan = (
                    _send(queued, decision) if isinstance(decision, Send) else _warm(queued, decision)
                )
                if self.on_load_change:
                    self._announce(outcome)
            self.waiting.pop(queued)(outcome)
            if self.waiting:
                self._follow_fleet()


def _send(queued: QueuedRequest, send: Send) -> Plan:
    if send.prefiller is None or send.prefiller is send.worker:
        candidates = queued.workers if send.prefiller is None else (*queued.workers, *queued.decoders)
        return Plan(_place(queued, _among(send.worker, candidates), Leg.WHOLE, queued.prompt))
    prefiller, decoder = _among(send.prefiller, queued.prefillers), _among(send.worker, queued.decoders)
    if decoder.is_barred(prefiller) or _may_deadlock(queued, prefiller, decoder):
        return Plan(_place(queued, decoder, Leg.WHOLE, queued.prompt))
    answer = _place(queued, decoder, Leg.DECODE, queued.prompt)
    decoder.expect_transfer(answer.flight, prefiller)
    return Plan(answer, _place(queued, prefiller, Leg.PREFILL, queued.prompt))


def _may_deadlock(queued: QueuedRequest, prefiller: Worker, decoder: Worker) -> bool:
    """A read needs free blocks, and pinned ones are freed only by a read.

    If no worker with pins of its own is given a read, those waits can form no cycle.
    """
    if decoder.pinned_tokens:
        return True
    pinned = prefiller.pinned_tokens if prefiller.role is Role.ANY else 0
    return pinned > 0 and pinned + queued.prompt_tokens > MAX_PINNED_SHARE * prefiller.kv_tokens


def _warm(queued: QueuedRequest, warm: Warm) -> Plan:
    worker = _among(warm.worker, (*queued.workers, *queued.prefillers, *queued.decoders))
    if not 0 < warm.tokens <= queued.warmable_tokens:
        raise ValueError(f"cannot warm {warm.tokens} of {queued.warmable_tokens} known tokens")
    return Plan(None, _place(queued, worker, Leg.PREFILL, queued.prompt.prefix(warm.tokens)))


def _among(chosen: contract.Worker, candidates: Sequence[Worker]) -> Worker:
    if not isinstance(chosen, Worker) or chosen not in candidates:
        raise ValueError(f"{chosen!r} is not a candidate for this leg")
    return chosen


def _place(queued: QueuedRequest, worker: Worker, leg: Leg, prompt: Prompt) -> Placement:
    return Placement(worker, worker.open(queued, prompt, leg, streamed=queued.streamed, timed=queued.plain))


class _LeastLoaded(Policy):
    def choose(self, request: contract.Request, workers: Sequence[contract.Worker]) -> contract.Worker:
        return min(workers, key=attrgetter("in_flight"))
