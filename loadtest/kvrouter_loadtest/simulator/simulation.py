"""Plays a workload's sessions through the router's scheduler."""

import gc
import random
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import cycle

from kvrouter import Policy
from kvrouter.blocks import TOKEN_BYTES, Prompt
from kvrouter.errors import InputError
from kvrouter.fleet.flight import Leg
from kvrouter.fleet.scraper import SCRAPE_SECONDS
from kvrouter.scheduling.queue import TICK_SECONDS
from kvrouter_loadtest.engine import VirtualClock
from kvrouter_loadtest.reports.measures import Outcome, Slo
from kvrouter_loadtest.simulator.client import Client
from kvrouter_loadtest.simulator.exchange import Exchange
from kvrouter_loadtest.simulator.fleet import Fleet, Network
from kvrouter_loadtest.simulator.replicas import Replica
from kvrouter_loadtest.workloads.workload import Session, Workload, filler

TOO_LONG = "longer than the model's context"


@dataclass(frozen=True, slots=True)
class Result:
    outcomes: list[Outcome]  # in the order in which they ended
    link_use: float  # of the busiest link
    splits: int
    slices: int


class Simulation:
    """The router is told each request's targets, and never its answer's length."""

    def __init__(
        self, workload: Workload, fleet: Fleet, policy: Policy, clients: Slo | Sequence[Client], seed: int = 0
    ) -> None:
        """`clients` has one for each session, or is the SLO of all."""
        if isinstance(clients, Slo):
            clients = [Client(clients)] * len(workload.sessions)
        self.clock = clock = VirtualClock()
        self.replicas: list[Replica] = []
        for each in [policy, *(deepcopy(policy) for _ in range(fleet.replicas - 1))]:
            self.replicas.append(Replica(fleet, each, clock, self.replicas))
        self._turns = cycle(self.replicas)
        self.workers = [worker for replica in self.replicas for worker in replica.workers]
        self._network = Network(fleet, clock)
        self._workload = workload
        self._clients = clients
        self._seed = seed
        self._max_tokens = fleet.engine.max_model_len
        self._outcomes: list[Outcome] = []
        self.sent_by: list[Client] = []  # for each outcome
        self._on_outcome: Callable[[Outcome], object] | None = None
        self._open_requests = 0
        self._ticking = False
        self._scraping = False

    def run(self, on_outcome: Callable[[Outcome], object] | None = None) -> Result:
        """`on_outcome` may end the run early by raising."""
        random.seed(self._seed)  # policies draw from the shared generator
        self._on_outcome = on_outcome
        for number, session in enumerate(self._workload.sessions):
            self.clock.call_at(session.start, partial(self._arrive, number, session, 0))
        # The collector would take a fifth of the time, scanning the index over and over.
        gc.collect()
        gc.disable()
        try:
            self.clock.run()
        finally:
            gc.enable()
        if any(replica.scheduler.policy_failures for replica in self.replicas):
            raise InputError("the policy failed, as logged above, so the figures would not be its own")
        prefills = sum(worker.counters.legs[Leg.PREFILL] for worker in self.workers)
        splits = sum(worker.counters.legs[Leg.DECODE] for worker in self.workers)
        return Result(self._outcomes, self._network.busiest(self.clock.now), splits, prefills - splits)

    def _arrive(self, name: int, session: Session, number: int) -> None:
        turn = session.turns[number]
        now = self.clock.now
        ended = partial(self._end, name, session, number)
        self._open_requests += 1
        if turn.input_length + turn.output_length > self._max_tokens:
            ended(Outcome(now, prompt_tokens=turn.input_length, error=TOO_LONG))
            return
        prompt = Prompt(self._workload.prompt(turn), turn.input_length)
        queued = self._clients[name].request(prompt, now, name)
        Exchange(
            queued,
            self._answer(session, number),
            next(self._turns),
            self._network,
            self.clock,
            ended,
        )
        if not self._scraping:
            self._scrape()
        if not self._ticking:
            self._ticking = True
            self.clock.call_at(now + TICK_SECONDS, self._tick)

    def _end(self, name: int, session: Session, number: int, outcome: Outcome) -> None:
        self._open_requests -= 1
        self._outcomes.append(outcome)
        self.sent_by.append(self._clients[name])
        if number + 1 < len(session.turns):
            due = self.clock.now + session.turns[number + 1].think_seconds
            self.clock.call_at(due, partial(self._arrive, name, session, number + 1))
        if self._on_outcome:
            # Not from here: the scheduler would take an exception for the policy's.
            self.clock.call_at(self.clock.now, partial(self._on_outcome, outcome))

    def _answer(self, session: Session, number: int) -> bytes:
        turn = session.turns[number]
        start = turn.input_length * TOKEN_BYTES
        size = turn.output_length * TOKEN_BYTES
        quoted = b""
        if session.system_length is not None and number + 1 < len(session.turns):
            quoted = self._workload.prompt(session.turns[number + 1])[start : start + size]
        return quoted if len(quoted) == size else filler(len(self._outcomes), turn.output_length)

    def _tick(self) -> None:
        for replica in self.replicas:
            replica.tick()
        self._ticking = self._open_requests > 0
        if self._ticking:
            self.clock.call_at(self.clock.now + TICK_SECONDS, self._tick)

    def _scrape(self) -> None:
        for worker in self.workers:
            worker.scrape()
        self._scraping = self._open_requests > 0
        if self._scraping:
            self.clock.call_at(self.clock.now + SCRAPE_SECONDS, self._scrape)


def simulate(workload: Workload, fleet: Fleet, policy: Policy, slo: Slo, seed: int = 0) -> Result:
    return Simulation(workload, fleet, policy, slo, seed).run()
