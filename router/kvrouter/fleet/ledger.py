"""The load that the routers have put on one worker, checked against what the worker reports. No I/O."""

import math
from collections.abc import Callable
from itertools import count

from kvrouter.fleet.flight import Flight, Leg, Snapshot
from kvrouter.fleet.latency import Latency
from kvrouter.fleet.prefills import PrefillQueue
from kvrouter.fleet.slots import Slots
from kvrouter.fleet.timings import decode_work, prefill_run_work, prefill_work
from kvrouter.vllm.metrics import Report

Clock = Callable[[], float]

# By then a worker's report includes a request that it was sent.
REPORT_LAG_SECONDS = 0.2
# Prefills share steps, so the ends of a shorter run would blur its time.
MIN_RUN_SECONDS = 0.4
# Times the tokens that are computed. The time of a smaller load would drown in the error of theirs.
MIN_LOADED_FACTOR = 10
# A report counts for so many of the usual gaps between two, within these bounds.
REPORT_LIFE_GAPS = 4
MIN_REPORT_LIFE_SECONDS = 2.0
MAX_REPORT_LIFE_SECONDS = 10.0


class Ledger:
    def __init__(self, latency: Latency, clock: Clock) -> None:
        self.latency = latency
        self.flights: dict[Flight, None] = {}
        self.prefills = PrefillQueue(latency)
        self.context_tokens = 0
        self.passing_tokens = 0  # of those, on prefill legs, which will not be decoded here
        self.sent_count = 0
        self.mirrored_count = 0
        # From the worker's own reports.
        self.foreign_requests = 0
        self.foreign_waiting = 0
        self.kv_correction = 0
        self.slots = Slots()
        self._run_from: Snapshot | None = None  # since then it has always had a prefill to do
        self._reported_at = -math.inf
        self._report_expires_at = math.inf
        self._clock = clock
        self._numbers = count()
        self._reserved: set[Flight] = set()  # decode legs whose prefill is still running
        # Unstreamed answers past their prefill, and the time up to which their tokens have been estimated.
        self._unstreamed: dict[Flight, None] = {}
        self._estimated_until = 0.0

    @property
    def own_requests(self) -> int:
        """This replica's."""
        return len(self.flights) - self.mirrored_count

    @property
    def ended_count(self) -> int:
        """Of the legs that were sent."""
        return self.sent_count - len(self.flights) + len(self._reserved)

    def open(self, flight: Flight) -> None:
        self.flights[flight] = None
        flight.number = next(self._numbers)
        if flight.mirrored:
            self.mirrored_count += 1
        self.context_tokens += flight.prompt_tokens
        self.kv_correction -= flight.shared_tokens
        if flight.leg is Leg.DECODE:
            self._reserved.add(flight)
            return
        self.sent(flight)
        self._end_due_prefills(flight.sent_at)
        self.prefills.add(flight)
        if flight.alone:
            self._run_from = flight.timed_from
        if flight.leg is Leg.PREFILL:
            self.passing_tokens += flight.prompt_tokens
        if self._unstreamed:
            # The prefill stalls them.
            hidden = self.prefills.hidden_steps(flight) * self.latency.step(0, 0)
            self._estimated_until += self.prefills.seconds_of(flight) - hidden

    def sent(self, flight: Flight) -> None:
        """Start the leg's clock. A decode leg is opened early and sent when its prefill has ended."""
        self._reserved.discard(flight)
        self.sent_count += 1
        flight.sent_at = self._clock()
        flight.timed_from = self._snapshot(flight.sent_at)

    def was_sent(self, flight: Flight) -> bool:
        return flight not in self._reserved

    def set_tokens(self, flight: Flight, tokens: int) -> None:
        """Its answer has so many by now. That replaces any estimate."""
        if not flight.streamed:
            self._unstreamed.pop(flight, None)
        self.context_tokens += tokens - flight.generated_tokens
        flight.generated_tokens = tokens
        if flight.first_token_at is None and not flight.unstreamed_answer:
            self._take_first_token(flight)

    def close(self, flight: Flight, completed: bool) -> None:
        now = self._clock()
        self._end_due_prefills(now)
        if flight in self.prefills.flights:
            self.prefills.remove(flight, now, completed)
        if flight.leg is Leg.PREFILL:
            self.passing_tokens -= flight.prompt_tokens
        elif completed and flight.timed and flight.generated_tokens:
            self._time_decode(flight, now)
        del self.flights[flight]
        if self.kv_correction < 0:
            self.kv_correction = min(self.kv_correction + flight.shared_tokens, 0)
        if flight.mirrored:
            self.mirrored_count -= 1
        self._reserved.discard(flight)
        self._unstreamed.pop(flight, None)
        self.context_tokens -= flight.prompt_tokens + flight.generated_tokens

    def reconcile(self, report: Report, kv_tokens: int | None, own_requests: int) -> None:
        """Take in a report. `own_requests` is the most of ours that it can have counted."""
        now = self._clock()
        life = REPORT_LIFE_GAPS * (now - self._reported_at)
        self._report_expires_at = now + min(max(life, MIN_REPORT_LIFE_SECONDS), MAX_REPORT_LIFE_SECONDS)
        self._reported_at = now
        self.prefills.predict_head()  # the model may have learned since
        self.foreign_requests = max(0, report.running + report.waiting - own_requests)
        self.foreign_waiting = min(self.foreign_requests, max(0, report.waiting - report.deferred))
        self.kv_correction = 0
        if kv_tokens is not None:
            # Shared prefixes take less memory than the ledger counts, others' requests more.
            not_yet_held = self.prefills.tokens + sum(flight.new_tokens for flight in self._reserved)
            self.kv_correction = kv_tokens - self.context_tokens + int(not_yet_held)
        self.slots.take_report(report, self.decoding(), self.expected_slots(), now)
        if self.slots.limit and self.slots.full:
            self.latency.model.slots = self.slots
        if not report.waiting:
            self._end_unstreamed_transfers()

    def expire_report(self, now: float) -> None:
        """What only an old report says is no longer believed."""
        if now > self._report_expires_at:
            self.foreign_requests = 0
            self.foreign_waiting = 0
            self.kv_correction = 0
            self.slots = Slots()
            self._report_expires_at = math.inf

    def expected_slots(self) -> int | None:
        return self.slots.expected(self.latency.model.slots, self._clock())

    def step_seconds(self, tokens: int = 0, sequences: int = 0, mixed: bool = False) -> float:
        context = self.context_tokens - self.passing_tokens + tokens
        if self.kv_correction > 0:
            context += self.kv_correction
        return self.latency.step(context, len(self.flights) + self.foreign_requests + sequences, mixed)

    def awaits_prefill(self, flight: Flight) -> bool:
        self._end_due_prefills(self._clock())
        if flight.leg is Leg.DECODE:
            return flight.first_token_at is None
        return flight in self.prefills.flights

    def decoding(self) -> int:
        """Requests past their prefill, other clients' included."""
        prefilling = self.prefills.flights
        if prefilling:
            self._end_due_prefills(self._clock())
        own = len(self.flights) - len(prefilling) - len(self._reserved)
        return own + self.foreign_requests - self.foreign_waiting

    def backlog(self) -> float:
        """Seconds of prefill that a new request would wait behind."""
        seconds = 0.0
        if self.prefills.flights:
            now = self._clock()
            self._end_due_prefills(now)
            if self.prefills.flights:
                seconds = self.prefills.seconds_left(now)
        if self.foreign_waiting:
            seconds += self.foreign_backlog()
        return seconds

    def foreign_backlog(self) -> float:
        return self.foreign_waiting * self.latency.prefill(self.latency.model.mean_prefill_tokens, 0)

    def overdue(self) -> float:
        if not self.prefills.flights:
            return 0.0
        now = self._clock()
        self._end_due_prefills(now)
        seconds = self.prefills.overdue_seconds(now)
        if seconds and self.prefills.is_due_a_probe(now):
            return 0.0
        return seconds

    # An answer that is not streamed shows nothing until its end, so its progress is estimated.

    def estimate_unstreamed(self) -> None:
        """Give those answers the tokens that they should have by now."""
        now = self._clock()
        self._end_due_prefills(now)
        if self._unstreamed:
            self._grow_unstreamed(now)

    def _end_due_prefills(self, now: float) -> None:
        """The prefill of such an answer is taken to end when the model says so."""
        prefills = self.prefills
        while prefills.head_ends_at <= now:
            head = prefills.head
            end = prefills.head_ends_at
            prefills.remove(head, end, computed=True)
            self._begin_unstreamed(head, end)

    def _end_unstreamed_transfers(self) -> None:
        """No request waits on the worker, so those that it knows of have their KV."""
        now = self._clock()
        for flight in self.flights:
            pulling = flight.leg is Leg.DECODE and flight.first_token_at is None and self.was_sent(flight)
            if pulling and flight.unstreamed_answer and flight.sent_at + REPORT_LAG_SECONDS < now:
                self._begin_unstreamed(flight, now)

    def _begin_unstreamed(self, flight: Flight, now: float) -> None:
        if self._unstreamed:
            self._grow_unstreamed(now)
        else:
            self._estimated_until = now + self.prefills.total_seconds()
        flight.first_token_at = now
        if not flight.generated_tokens:
            flight.generated_tokens = 1
            self.context_tokens += 1
            self._unstreamed[flight] = None

    def _grow_unstreamed(self, now: float) -> None:
        token_seconds = self.step_seconds() / self.latency.acceptance.tokens_per_step
        tokens = int((now - self._estimated_until) / token_seconds)
        if tokens <= 0:
            return
        self._estimated_until += tokens * token_seconds
        for flight in self._unstreamed:
            flight.generated_tokens += tokens
        self.context_tokens += tokens * len(self._unstreamed)

    # First tokens and ends teach the latency model.

    def _take_first_token(self, flight: Flight) -> None:
        now = self._clock()
        flight.first_token_at = now
        self._end_due_prefills(now)
        if flight in self.prefills.flights:
            self.prefills.drop_overtaken(flight, now)
            self.prefills.remove(flight, now, computed=True)
        # Beside other prefills, or behind others' requests, the wait cannot be told from the work.
        crowded = self.prefills.flights or self.foreign_requests
        if flight.timed and not crowded and not self.latency.model.has_enough_samples(now):
            self._time_first_token(flight, now)
        flight.timed_from = self._snapshot(now)
        is_blurred = self.foreign_requests or self.slots.full or any(flight.offloaded)
        if flight.timed and self.prefills.flights and not is_blurred:
            self._time_prefill_run(flight.timed_from)
        else:
            self._run_from = None

    def _time_prefill_run(self, end: Snapshot) -> None:
        """In a flood of prefills with short answers, no single request can be timed. A run of them can."""
        start = self._run_from
        if start and end.time - start.time < MIN_RUN_SECONDS:
            return
        self._run_from = end
        if start and not self.latency.model.was_timed_since(start.time):
            self.latency.observe(prefill_run_work(start, end), end.time - start.time, end.time)

    def _time_first_token(self, flight: Flight, now: float) -> None:
        seconds = now - flight.sent_at
        if flight.leg is Leg.DECODE:
            tokens = flight.new_tokens + flight.contending_tokens
            self.latency.observe_transfer(tokens, flight.reach, seconds, now)
        elif flight.alone and not self.slots.full:
            context_tokens = self.context_tokens - flight.prompt_tokens
            work = prefill_work(flight, self.prefills, context_tokens, len(self.flights) - 1)
            loaded = sum(flight.offloaded)
            if not loaded:
                self.latency.observe(work, seconds, now)
            elif loaded > MIN_LOADED_FACTOR * flight.new_tokens:
                self.latency.observe_load(flight.offloaded, seconds - self.latency.predict(work), now)

    def _time_decode(self, flight: Flight, now: float) -> None:
        model = self.latency.model
        model.count_request(flight.new_tokens, flight.generated_tokens)
        if self.foreign_requests or model.has_enough_samples(now):
            return
        if any(flight.offloaded) and not flight.streamed:
            return  # its load cannot be told from its steps
        steps = self.latency.acceptance.steps(flight.generated_tokens, flight.deltas)
        if work := decode_work(flight, steps, self._snapshot(now)):
            self.latency.observe(work, now - flight.timed_from.time, now)

    def _snapshot(self, now: float) -> Snapshot:
        prefills = self.prefills
        return Snapshot(
            time=now,
            prefill_tokens=prefills.done_tokens,
            attention_pairs=prefills.done_pairs,
            hidden_steps=prefills.done_hidden_steps,
            context_tokens=self.context_tokens - self.passing_tokens,
            sequences=len(self.flights),
        )
