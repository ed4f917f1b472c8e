"""Things that happen to a simulated worker, beyond the router's control."""

import random
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from msgspec import structs

from kvrouter.vllm.metrics import Report
from kvrouter_loadtest.engine import Sequence
from kvrouter_loadtest.simulator.simulation import Simulation
from kvrouter_loadtest.workloads.workload import filler


class Disturbance(Protocol):
    def arrange(self, simulation: Simulation) -> None:
        """Call before the simulation runs."""


@dataclass(frozen=True)
class Stall:
    """Its engine makes no step, while its health and its reports look well."""

    worker: int
    at: float
    seconds: float

    def arrange(self, simulation: Simulation) -> None:
        engine = simulation.workers[self.worker].engine
        simulation.clock.call_at(self.at, partial(engine.stall, self.seconds))


@dataclass(frozen=True)
class Join:
    worker: int
    at: float

    def arrange(self, simulation: Simulation) -> None:
        _set_healthy(simulation, self.worker, False)
        simulation.clock.call_at(self.at, partial(_set_healthy, simulation, self.worker, True))


@dataclass(frozen=True)
class Leave:
    """It ends the requests that it has."""

    worker: int
    at: float

    def arrange(self, simulation: Simulation) -> None:
        simulation.clock.call_at(self.at, partial(_set_healthy, simulation, self.worker, False))


@dataclass(frozen=True)
class Drain:
    """It takes no more requests, but stays up."""

    worker: int
    at: float

    def arrange(self, simulation: Simulation) -> None:
        def begin() -> None:
            for replica in simulation.replicas:
                worker = replica.workers[self.worker]
                replica.registry.describe(worker, structs.replace(worker.entry, draining=True))

        simulation.clock.call_at(self.at, begin)


@dataclass(frozen=True)
class FalseReport:
    """The router gets this report, and then none for so many seconds."""

    worker: int
    at: float
    seconds: float
    report: Report

    def arrange(self, simulation: Simulation) -> None:
        worker = simulation.workers[self.worker]

        def begin() -> None:
            worker.take_report(self.report, worker.ledger.ended_count)
            worker.scrapes_hang = True

        def end() -> None:
            worker.scrapes_hang = False

        simulation.clock.call_at(self.at, begin)
        simulation.clock.call_at(self.at + self.seconds, end)


@dataclass(frozen=True)
class ForeignLoad:
    """Another client calls the worker directly, with Poisson arrivals."""

    worker: int
    rate: float
    until: float
    prompt_tokens: int
    output_tokens: int

    def arrange(self, simulation: Simulation) -> None:
        engine = simulation.workers[self.worker].engine
        rng = random.Random(self.worker)
        tokens = filler(self.worker, self.prompt_tokens + self.output_tokens)
        at = rng.expovariate(self.rate)
        while at < self.until:
            # A salt of its own keeps each from hitting the one before.
            sequence = Sequence(tokens, self.prompt_tokens, salt=str(at))
            simulation.clock.call_at(at, partial(engine.submit, sequence))
            at += rng.expovariate(self.rate)


def _set_healthy(simulation: Simulation, number: int, healthy: bool) -> None:
    for replica in simulation.replicas:
        replica.registry.set_healthy(replica.workers[number], healthy)
