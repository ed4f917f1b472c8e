"""One vLLM worker, or one rank of a data-parallel one, as the router knows it. No I/O."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, Protocol

from kvrouter.blocks import Prompt
from kvrouter.fleet.adapters import Adapters
from kvrouter.fleet.entry import Entry
from kvrouter.fleet.latency import Latency, ModelLatency
from kvrouter.fleet.ledger import Clock, Flight, Ledger, Leg
from kvrouter.fleet.outlier_detection import OutlierDetection
from kvrouter.fleet.topology import OVERLAP, BarredSources, Place, Reach
from kvrouter.index.audit import Audit
from kvrouter.index.cache import Hit, WorkerCache
from kvrouter.vllm.ranks import Numbering
from kvrouter.vllm.reports import Report

# The share of a recomputation that loading an offloaded block saves.
CPU_HIT_WORTH = 0.75
STORAGE_HIT_WORTH = 0.25
MIN_STEP_BUDGET = 256


class HasPrompt(Protocol):
    @property
    def prompt(self) -> Prompt: ...


class Worker:
    def __init__(self, entry: Entry, clock: Clock, rank: int = 0, numbering: Numbering | None = None) -> None:
        """`numbering` is None unless its server has several ranks."""
        self.name = f"{entry.url}@{rank}" if numbering else entry.url
        self.rank, self.numbering = rank, numbering
        self.entry, self.role, self.place = entry, entry.role, Place()
        self.healthy = False
        self.ejections = 0
        self.adapters = Adapters()
        self.sources = BarredSources()
        self.uplink: dict[Flight, None] = {}  # the transfers into its node, which the registry shares out
        self.coordinates: dict[str, Any] = {}  # what a connector has learned of it
        self.prefill_seconds_total = 0.0
        self.transfers: Counter[str] = Counter()  # by prefiller
        self.models: list[dict[str, Any]] = []  # its /v1/models entries
        self.cache = WorkerCache()
        self.audit = Audit(self.cache)
        self.outlier = OutlierDetection()
        self.report = Report()
        self.ledger = Ledger(Latency(ModelLatency()), clock)
        self.dispatches: Counter[Leg] = Counter()
        self.readers: set[Flight] = set()  # the decode legs of its prefills, on other workers
        self.claims: Sequence[Any] = ()  # for policies; the worker never reads them
        self._clock = clock

    def __repr__(self) -> str:
        return f"<Worker {self.name}>"

    @property
    def takes_requests(self) -> bool:
        return self.healthy and not self.entry.draining

    @property
    def own_requests(self) -> int:
        """This replica's."""
        return len(self.ledger.flights) - self.ledger.mirrored_count

    @property
    def local_rank(self) -> int:
        return self.numbering.ranks.index(self.rank) if self.numbering else 0

    @property
    def rank_header(self) -> bytes:
        return b"x-data-parallel-rank: %d\r\n" % self.numbering.number(self.rank) if self.numbering else b""

    def is_barred(self, prefiller: object) -> bool:
        return prefiller in self.sources.barred(self._clock()) if self.sources else False

    def expect_transfer(self, flight: Flight, prefiller: "Worker") -> None:
        prefiller.readers.add(flight)
        self.transfers[prefiller.name] += not flight.mirrored
        flight.reach = self.place.reach(prefiller.place)
        if flight.reach is not Reach.NODE:
            self.uplink[flight] = None

    def start_transfer(self, flight: Flight) -> None:
        if flight in self.uplink:
            flight.contending_tokens = self._contending(flight.new_tokens, under_way=True)
        self.ledger.sent(flight)

    def _contending(self, tokens: float, under_way: bool) -> float:
        """Transfers share a link equally, so each delays another by the smaller of the two."""
        for flight in [flight for flight in self.uplink if flight.first_token_at is not None]:
            del self.uplink[flight]
        return sum(
            min(tokens, flight.new_tokens) for flight in self.uplink if flight.sent_at or not under_way
        )

    def open(self, request: object, prompt: Prompt, leg: Leg, *, streamed: bool, timed: bool) -> Flight:
        """Take load, and credit the prompt's blocks."""
        cached, tokens = self.cache.cached_tokens(prompt), prompt.total_tokens
        saved = _saved(self.cache.match(prompt)) if self.cache.offloads else cached
        flight = Flight(request, leg, prompt, tokens, tokens - saved, streamed, timed)
        flight.credited = self.cache.credit(prompt, self._clock())
        self.ledger.open(flight)
        self.dispatches[leg] += 1
        self.audit.count(tokens, cached)
        if prompt.adapter:
            self.adapters.open(prompt.adapter)
        if leg is not Leg.DECODE:
            self.prefill_seconds_total += self.ledger.latency.prefill(
                flight.new_tokens, flight.attention_pairs
            )
        return flight

    def close(self, flight: Flight, completed: bool) -> None:
        """Release load. Closing twice is harmless."""
        if flight in self.ledger.flights:
            computed = completed or not self.ledger.awaits_prefill(flight)
            self.ledger.close(flight, completed)
            self.uplink.pop(flight, None)
            if flight.prompt.adapter:
                self.adapters.close(flight.prompt.adapter)
            if completed:
                prompt = flight.prompt
                # A slice is sent as token ids, so it could not show that they are the wrong ones.
                telling = (
                    flight.credited
                    and flight.leg is not Leg.PREFILL
                    and prompt.exact == prompt.length
                    and not prompt.converted
                )
                self.audit.answered(flight.credited[-1] if telling else None, self._clock())
            if computed:
                self.cache.computed(flight.prompt)
            else:
                self._withdraw(flight.credited)

    def take_report(self, report: Report, ended_before: int) -> None:
        """`ended_before` is the ledger's count of ended legs when the report was asked for."""
        ledger, now = self.ledger, self._clock()
        kv_tokens = None if report.kv_usage is None else int(report.kv_usage * self.cache.capacity_tokens)
        own_requests = ledger.sent_count - ended_before
        ledger.reconcile(report.running, report.waiting, kv_tokens, own_requests, report.deferred)
        self.cache.expire(now)
        ledger.latency.fade(now)
        self.report = report
        # A server with ranks does not say which of them has an adapter.
        self.adapters.take_report(() if self.numbering else report.adapters, report.max_adapters)
        # A prefill that came in smaller pieces than it was sent in shows the step budget.
        largest = self.cache.largest_store
        chunked = MIN_STEP_BUDGET / 2 <= largest < ledger.largest_prefill / 2
        ledger.step_budget = largest if chunked else math.inf

    def _withdraw(self, credited: Sequence[int]) -> None:
        """A sibling that was sent after those blocks will now compute them itself."""
        state, keys = self.cache.state, set(credited)
        for sibling in self.ledger.prefilling if keys else ():
            if shared := keys.intersection(sibling.prompt.keys(state.model, state.block_size)):
                sibling.credited = [*sibling.credited, *shared]
                keys -= shared
        self.cache.withdraw(keys)

    # What follows is the view that policies get; scheduling.contract documents it.

    @property
    def node(self) -> str:
        return self.place.node

    @property
    def flights(self) -> Collection[Flight]:
        self.ledger.estimate_unseen()
        return self.ledger.flights.keys()

    @property
    def in_flight(self) -> int:
        return len(self.ledger.flights) + self.ledger.foreign_requests

    @property
    def decoding(self) -> int:
        return self.ledger.decoding()

    @property
    def kv_tokens(self) -> int:
        return self.cache.capacity_tokens

    @property
    def free_kv_tokens(self) -> int:
        used = self.ledger.context_tokens + self.ledger.kv_correction
        return self.cache.capacity_tokens - (used if used > 0 else 0)

    @property
    def pinned_tokens(self) -> int:
        return sum([flight.prompt_tokens for flight in self.readers if flight.first_token_at is None])

    @property
    def mean_output_tokens(self) -> float:
        return self.ledger.latency.model.mean_output_tokens

    @property
    def short_output_tokens(self) -> float:
        return self.ledger.latency.model.short_output_tokens

    @property
    def prediction_error(self) -> float:
        return self.ledger.latency.model.compute.error

    def cached_tokens(self, request: HasPrompt) -> int:
        return self.cache.cached_tokens(request.prompt)

    def prefill_seconds(self, request: HasPrompt) -> float:
        prompt, cache = request.prompt, self.cache
        tokens = prompt.total_tokens
        new = tokens - (_saved(cache.match(prompt)) if cache.offloads else cache.cached_tokens(prompt))
        seconds = self.ledger.latency.prefill(new, new * (tokens - new / 2))
        return seconds + self.adapters.load_seconds(prompt.adapter) if prompt.adapter else seconds

    def transfer_seconds(self, request: HasPrompt, prefiller: Any) -> float:
        if self.is_barred(prefiller):
            return math.inf
        tokens, reach = request.prompt.length - self.cached_tokens(request), self.place.reach(prefiller.place)
        shared = 0.0 if reach is Reach.NODE else OVERLAP * self._contending(tokens, under_way=False)
        return self.ledger.latency.transfer(tokens + shared, reach)

    def chunk_seconds(self, request: HasPrompt) -> float:
        budget = self.ledger.step_budget
        return self.ledger.latency.prefill(budget, budget * max(request.prompt.total_tokens, 1))

    def prefix_within(self, request: HasPrompt, seconds: float) -> int:
        cached, size = self.cached_tokens(request), self.cache.state.block_size
        new = self.ledger.latency.tokens_within(max(seconds, 0), cached) if seconds < math.inf else math.inf
        blocks = int(min(cached + max(new, size), request.prompt.length)) // size
        return blocks * size if self.report.caches_prefixes and blocks * size > cached else 0

    def step_seconds(self, request: HasPrompt | None = None, *, mixed: bool = False) -> float:
        if request is None:
            return self.ledger.step_seconds(0, 0, mixed)
        return self.ledger.step_seconds(request.prompt.length, 1, mixed)

    def backlog_seconds(self) -> float:
        return self.ledger.backlog()

    def slot_wait_seconds(self) -> float:
        slots = self.ledger.slots
        if slots is None or self.in_flight < slots:
            return 0.0
        return (self.in_flight + 1 - slots) / slots * self.mean_output_tokens * self.step_seconds()


def _saved(hit: Hit) -> float:
    return hit.gpu + CPU_HIT_WORTH * hit.cpu + STORAGE_HIT_WORTH * hit.storage
