"""The load that the routers have put on one worker, checked against what the worker reports."""

import math
from collections.abc import Callable, Sequence
from enum import StrEnum
from itertools import count
from typing import Any

from msgspec import Struct

from kvrouter.blocks import Prompt
from kvrouter.fleet.latency import HIDDEN_SHARE, HIDING_TOKENS, Latency, Work
from kvrouter.fleet.topology import Reach

Clock = Callable[[], float]

# A shorter answer says more about its first and last chunk than about a decode step.
MIN_TIMED_STEPS = 8
# By then a worker's report includes a request that it was sent.
REPORT_LAG_SECONDS = 0.2


class Leg(StrEnum):
    WHOLE = "whole"
    PREFILL = "prefill"
    DECODE = "decode"


class Flight(Struct, eq=False, weakref=True):
    """One leg of a request on one worker, from the decision until its end."""

    request: Any  # for policies; the ledger never reads it
    leg: Leg
    prompt: Prompt
    prompt_tokens: int
    # What the worker lacks: to compute, or on a decode leg to fetch.
    new_tokens: float
    streamed: bool
    # Whether its timings may teach the latency model.
    timed: bool
    mirrored: bool = False  # it is another replica's
    shared: bool = False  # other replicas have been told of it
    reach: Reach = Reach.NODE  # of a decode leg's transfer
    contending_tokens: float = 0.0  # of other transfers on its link, when it began
    number: int = 0
    sent_at: float = 0.0
    first_token_at: float | None = None
    generated_tokens: int = 0
    deltas: int = 0  # the events of its stream that had output
    credited: Sequence[int] = ()
    alone: bool = False  # no other prefill was queued ahead of it
    # The time and the ledger's totals when the span now being timed began.
    mark: tuple[float, float, float, float, int, int] = (0.0, 0.0, 0.0, 0.0, 0, 0)
    attention_pairs: float = 0.0
    blind: bool = False  # nothing will show until its answer is complete

    def __post_init__(self) -> None:
        self.attention_pairs = self.new_tokens * (self.prompt_tokens - self.new_tokens / 2)
        self.blind = not self.streamed and self.leg is not Leg.PREFILL


class Ledger:
    def __init__(self, latency: Latency, clock: Clock) -> None:
        self.latency = latency
        self.flights: dict[Flight, None] = {}
        self.prefilling: dict[Flight, None] = {}  # in the order in which the worker will take them
        self.context_tokens = 0
        self.passing_tokens = 0  # of those, on prefill legs, which will not be decoded here
        self.sent_count = self.mirrored_count = 0
        self._numbers = count()
        self.step_budget = math.inf
        self.largest_prefill = 0.0
        self._reserved: set[Flight] = set()  # decode legs whose prefill is still running
        # From the worker's own reports.
        self.foreign_requests = 0
        self.foreign_waiting = 0
        self.kv_correction = 0
        self.slots: int | None = None
        self._peak_running = 0
        self._was_full = False
        self._clock = clock
        # Of the first prefill: its start, its predicted length, and if it is blind, its end.
        self._head_since = self._head_seconds = 0.0
        self._settles_at = math.inf
        self._queued_tokens = self._queued_pairs = 0.0
        self._done_tokens = self._done_pairs = self._done_hidden = 0.0
        # Blind flights past their prefill, and the time up to which their steps have been counted.
        self._unseen: dict[Flight, None] = {}
        self._stepped_until = 0.0

    def open(self, flight: Flight) -> None:
        self.flights[flight] = None
        flight.number = next(self._numbers)
        self.mirrored_count += flight.mirrored
        self.context_tokens += flight.prompt_tokens
        if flight.leg is Leg.DECODE:
            self._reserved.add(flight)
            return
        self.sent(flight)
        if self._settles_at <= flight.sent_at:
            self._settle(flight.sent_at)
        flight.alone = not self.prefilling
        self.prefilling[flight] = None
        if flight.alone:
            self._time_head(flight.sent_at)
        self._queued_tokens += flight.new_tokens
        self._queued_pairs += flight.attention_pairs
        if flight.leg is Leg.PREFILL:
            self.passing_tokens += flight.prompt_tokens
        if self._unseen:
            hidden = self._hidden_steps(flight) * self.latency.step(0, 0)
            self._stepped_until += self._prefill_seconds(flight) - hidden

    def sent(self, flight: Flight) -> None:
        """Start the leg's clock. A decode leg is opened early and sent when its prefill has ended."""
        self._reserved.discard(flight)
        self.sent_count += 1
        flight.sent_at = self._clock()
        self._mark(flight, flight.sent_at)

    def was_sent(self, flight: Flight) -> bool:
        return flight not in self._reserved

    def set_tokens(self, flight: Flight, tokens: int) -> None:
        """Its answer has so many by now. That replaces any estimate."""
        if not flight.streamed:
            self._unseen.pop(flight, None)
        self.context_tokens += tokens - flight.generated_tokens
        flight.generated_tokens = tokens
        if flight.first_token_at is None and not flight.blind:
            self._first_token(flight)

    def estimate_unseen(self) -> None:
        """Give blind flights the tokens that they should have by now."""
        now = self._clock()
        self._settle(now)
        self._step_unseen(now)

    def step_seconds(self, tokens: int = 0, sequences: int = 0, mixed: bool = False) -> float:
        context = (
            self.context_tokens - self.passing_tokens + (self.kv_correction if self.kv_correction > 0 else 0)
        )
        return self.latency.step(
            context + tokens, len(self.flights) + self.foreign_requests + sequences, mixed
        )

    def close(self, flight: Flight, completed: bool) -> None:
        now = self._clock()
        if self._settles_at <= now:
            self._settle(now)
        if flight in self.prefilling:
            self._end_prefill(flight, now, completed)
        if flight.leg is Leg.PREFILL:
            self.passing_tokens -= flight.prompt_tokens
        elif completed and flight.timed and flight.generated_tokens:
            self._time_decode(flight, now)
        del self.flights[flight]
        self.mirrored_count -= flight.mirrored
        self._reserved.discard(flight)
        self._unseen.pop(flight, None)
        self.context_tokens -= flight.prompt_tokens + flight.generated_tokens

    @property
    def ended_count(self) -> int:
        """Of the legs that were sent."""
        return self.sent_count - len(self.flights) + len(self._reserved)

    def awaits_prefill(self, flight: Flight) -> bool:
        self._settle(self._clock())
        return flight in self.prefilling or (flight.leg is Leg.DECODE and flight.first_token_at is None)

    def decoding(self) -> int:
        """Requests past their prefill, other clients' included."""
        if self.prefilling and self._settles_at <= (now := self._clock()):
            self._settle(now)
        own = len(self.flights) - len(self.prefilling) - len(self._reserved)
        return own + self.foreign_requests - self.foreign_waiting

    def backlog(self) -> float:
        """Seconds of prefill that a new request would wait behind."""
        seconds = 0.0
        if self.prefilling and self._settles_at <= (now := self._clock()):
            self._settle(now)
        if self.prefilling:
            seconds = self.latency.prefill(self._queued_tokens, self._queued_pairs)
            # An overdue prefill is still not done.
            seconds -= min(now - self._head_since, 0.9 * self._head_seconds, 0.9 * seconds)
        if self.foreign_waiting:
            seconds += self.foreign_waiting * self.latency.prefill(self.latency.model.mean_prefill_tokens, 0)
        return seconds

    def next_prefill_seconds(self) -> float:
        return next(map(self._prefill_seconds, self.prefilling), 0.0)

    def reconcile(
        self, running: int, waiting: int, kv_tokens: int | None, own_requests: int, deferred: int = 0
    ) -> None:
        """Take in a report. `own_requests` is the most of ours that it can have counted."""
        self._time_head(self._head_since)  # the model may have learned since
        self.foreign_requests = max(0, running + waiting - own_requests)
        self.foreign_waiting = min(self.foreign_requests, max(0, waiting - deferred))
        if kv_tokens is not None:
            # Shared prefixes take less memory than the ledger counts, others' requests more.
            not_yet_held = self._queued_tokens + sum(flight.new_tokens for flight in self._reserved)
            self.kv_correction = kv_tokens - self.context_tokens + int(not_yet_held)
        # max_num_seqs is not reported: it is where `running` stops while others wait, though no
        # prefill is using up the step's budget.
        full = waiting > deferred and max(self._peak_running, 1) <= running <= self.decoding()
        if running > self._peak_running:
            self._peak_running, self.slots = running, None
        elif full and self._was_full:
            self.slots = running
        elif not waiting and own_requests > running == self.slots:
            self.slots = None
        self._was_full = full
        if not waiting:
            now = self._clock()
            for flight in self.flights:
                pulling = (
                    flight.leg is Leg.DECODE
                    and flight.first_token_at is None
                    and flight not in self._reserved
                )
                if pulling and flight.blind and flight.sent_at + REPORT_LAG_SECONDS < now:
                    self._begin_unseen(flight, now)

    def _prefill_seconds(self, flight: Flight) -> float:
        return self.latency.prefill(flight.new_tokens, flight.attention_pairs)

    def _settle(self, now: float) -> None:
        """A blind prefill is taken to end when the model says so."""
        while (end := self._settles_at) <= now:
            self._end_prefill(head := next(iter(self.prefilling)), end, True)
            self._begin_unseen(head, end)

    def _time_head(self, since: float) -> None:
        self._head_since, self._settles_at = since, math.inf
        for head in self.prefilling:
            self._head_seconds = self._prefill_seconds(head)
            if head.blind:
                self._settles_at = since + self._head_seconds
            return

    def _begin_unseen(self, flight: Flight, now: float) -> None:
        if self._unseen:
            self._step_unseen(now)
        else:
            self._stepped_until = now + self.latency.prefill(self._queued_tokens, self._queued_pairs)
        flight.first_token_at = now
        if not flight.generated_tokens:
            flight.generated_tokens, self._unseen[flight] = 1, None
            self.context_tokens += 1

    def _step_unseen(self, now: float) -> None:
        if self._unseen and (steps := int((now - self._stepped_until) / (step := self.step_seconds()))) > 0:
            self._stepped_until += steps * step
            for flight in self._unseen:
                flight.generated_tokens += steps
            self.context_tokens += steps * len(self._unseen)

    def _chunks(self, flight: Flight) -> int:
        return math.ceil(flight.new_tokens / self.step_budget) or 1

    def _hidden_steps(self, flight: Flight) -> float:
        share = flight.new_tokens / HIDING_TOKENS
        return HIDDEN_SHARE * (share if share < 1 else min(self._chunks(flight), share))

    def _end_prefill(self, flight: Flight, now: float, computed: bool) -> None:
        was_head = flight is next(iter(self.prefilling))
        del self.prefilling[flight]
        tokens, pairs = flight.new_tokens, flight.attention_pairs
        if self.prefilling:
            self._queued_tokens -= tokens
            self._queued_pairs -= pairs
            if was_head:
                self._time_head(now)
        else:
            self._queued_tokens, self._queued_pairs, self._settles_at = 0.0, 0.0, math.inf
        if computed:
            self._done_tokens += tokens
            self._done_pairs += pairs
            self._done_hidden += self._hidden_steps(flight)
            if tokens > self.largest_prefill:
                self.largest_prefill = tokens

    def _first_token(self, flight: Flight) -> None:
        now = flight.first_token_at = self._clock()
        self._settle(now)
        if flight in self.prefilling:
            self._end_prefill(flight, now, True)
        context, others = self.context_tokens - flight.prompt_tokens, len(self.flights) - 1
        # Beside other prefills, or behind others' requests, the wait cannot be told from the work.
        if flight.timed and not (
            self.prefilling or self.foreign_requests or self.latency.model.has_enough_samples(now)
        ):
            seconds = now - flight.sent_at
            if flight.leg is Leg.DECODE:
                self.latency.observe_transfer(
                    flight.new_tokens + flight.contending_tokens, flight.reach, seconds, now
                )
            elif flight.alone and not self._was_full:
                # On average it also waits for half of the step in progress.
                steps = self._chunks(flight) + (0.5 if others else 0)
                fixed = steps - self._hidden_steps(flight)
                work = Work(
                    1, flight.new_tokens, flight.attention_pairs, fixed, steps * context, steps * others
                )
                self.latency.observe(work, seconds, now)
        self._mark(flight, now)

    def _mark(self, flight: Flight, now: float) -> None:
        context = self.context_tokens - self.passing_tokens
        flight.mark = now, self._done_tokens, self._done_pairs, self._done_hidden, context, len(self.flights)

    def _time_decode(self, flight: Flight, now: float) -> None:
        """The span since the first token, or since sending if none was seen, held steps and prefills."""
        self.latency.model.count_request(flight.new_tokens, flight.generated_tokens)
        steps = flight.generated_tokens - (1 if flight.streamed else 0)
        if (
            self.foreign_requests
            or (flight.streamed and steps < MIN_TIMED_STEPS)
            or self.latency.model.has_enough_samples(now)
        ):
            return
        since, done_tokens, done_pairs, done_hidden, context, sequences = flight.mark
        work = Work(
            0 if flight.streamed else 1,
            self._done_tokens - done_tokens,
            self._done_pairs - done_pairs,
            max(steps - self._done_hidden + done_hidden, (1 - HIDDEN_SHARE) * steps),
            steps * (context + self.context_tokens - self.passing_tokens) / 2,
            steps * (sequences + len(self.flights)) / 2,
        )
        self.latency.observe(work, now - since, now)
