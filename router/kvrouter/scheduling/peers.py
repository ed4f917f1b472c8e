"""Puts other replicas' requests into this one's ledgers, so that every policy sees the whole load. No I/O.

A report holds all of a replica's flights on the workers that it names, so a lost one does no lasting harm.
Times travel as ages, since replicas share no clock.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from kvrouter.fleet.ledger import Clock, Flight, Leg
from kvrouter.fleet.registry import Registry
from kvrouter.fleet.worker import Worker
from kvrouter.prompt.keys import Prompt
from kvrouter.scheduling.contract import SLO
from kvrouter.scheduling.queue import Ticket

# After this much silence a replica's requests count only as far as the workers report them.
FORGET_SECONDS = 3.0
MAX_PEERS = 256


class FlightReport(Struct, array_like=True, gc=False):
    number: int
    leg: Leg
    sent: bool  # a decode leg is not, while its prefill runs
    prompt_tokens: int
    new_tokens: float
    generated_tokens: int
    first_token_age: float | None
    age: float
    streamed: bool
    ttft: float | None
    tpot: float | None
    itl: float | None
    prefiller: str


class WorkerReport(Struct, omit_defaults=True):
    flights: list[FlightReport] = []
    # Since the last report: the keys of each prompt that no event will confirm, and for the audit,
    # the prompt tokens sent and those taken to be cached.
    modelled: list[list[int]] = []
    prompt_tokens: int = 0
    cached_tokens: int = 0


class LoadReport(Struct):
    replica: str
    workers: dict[str, WorkerReport]


@dataclass
class _Peer:
    heard_at: float
    flights: dict[Worker, dict[int, Flight]] = field(default_factory=dict)


class Peers:
    def __init__(self, replica: str, registry: Registry, clock: Clock) -> None:
        self._replica, self._clock = replica, clock
        self._workers = {worker.name: worker for worker in registry.workers}
        self._peers: dict[str, _Peer] = {}
        self._reported: dict[Worker, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self._peers)

    def report(self, workers: Iterable[Worker]) -> LoadReport:
        return LoadReport(self._replica, {worker.name: self._report(worker) for worker in workers})

    def take(self, report: LoadReport) -> None:
        if report.replica == self._replica:
            return
        if report.replica not in self._peers:
            if len(self._peers) >= MAX_PEERS:
                return
            self._peers[report.replica] = _Peer(0.0)
        peer = self._peers[report.replica]
        peer.heard_at = self._clock()
        for name, load in report.workers.items():
            if worker := self._workers.get(name):
                self._mirror(worker, peer.flights.setdefault(worker, {}), load.flights)
                for keys in load.modelled:
                    worker.cache.credit_modelled(keys)
                worker.audit.count(load.prompt_tokens, load.cached_tokens, own=False)

    def forget_silent(self) -> None:
        for name, peer in list(self._peers.items()):
            if peer.heard_at + FORGET_SECONDS < self._clock():
                del self._peers[name]
                for worker, flights in peer.flights.items():
                    self._mirror(worker, flights, [])

    def _report(self, worker: Worker) -> WorkerReport:
        now, report = self._clock(), WorkerReport()
        for flight in worker.flights:
            if flight.mirrored:
                continue
            ticket: Ticket = flight.request
            slo, first, prefill = ticket.slo, flight.first_token_at, ticket.plan and ticket.plan.prefill
            report.flights.append(
                FlightReport(
                    flight.number,
                    flight.leg,
                    worker.ledger.was_sent(flight),
                    flight.prompt_tokens,
                    flight.new_tokens,
                    flight.generated_tokens,
                    None if first is None else now - first,
                    now - ticket.arrival,
                    ticket.streamed,
                    slo.ttft,
                    slo.tpot,
                    slo.itl,
                    prefill.worker.name if prefill and flight.leg is Leg.DECODE else "",
                )
            )
            if not flight.shared and (keys := worker.cache.modelled_keys(flight.prompt)):
                report.modelled.append(keys)
            flight.shared = True
        totals = worker.audit.totals
        before, self._reported[worker] = self._reported.get(worker, totals), totals
        report.prompt_tokens, report.cached_tokens = totals[0] - before[0], totals[1] - before[1]
        return report

    def _mirror(self, worker: Worker, known: dict[int, Flight], reports: list[FlightReport]) -> None:
        ledger, now = worker.ledger, self._clock()
        for number in known.keys() - {report.number for report in reports}:
            flight = known.pop(number)
            ledger.close(flight, completed=True)
            for prefiller in flight.request.prefillers:
                prefiller.readers.discard(flight)
        for report in reports:
            flight = known.get(report.number) or known.setdefault(report.number, self._open(worker, report))
            if report.sent and not ledger.was_sent(flight):
                ledger.sent(flight)
            if report.first_token_age is not None:
                ledger.progress(flight, report.generated_tokens - flight.generated_tokens)
                flight.first_token_at = now - report.first_token_age

    def _open(self, worker: Worker, report: FlightReport) -> Flight:
        """Its owner estimates the progress of an answer that is not streamed, so here all count as seen."""
        prompt, tokens = Prompt(batched_tokens=report.prompt_tokens), report.prompt_tokens
        slo = SLO(ttft=report.ttft, tpot=report.tpot, itl=report.itl)
        ticket = Ticket("", prompt, self._clock() - report.age, slo, streamed=report.streamed)
        flight = Flight(ticket, report.leg, prompt, tokens, report.new_tokens, True, False, mirrored=True)
        worker.ledger.open(flight)
        if prefiller := self._workers.get(report.prefiller):
            ticket.prefillers = (prefiller,)
            prefiller.readers.add(flight)
        return flight
