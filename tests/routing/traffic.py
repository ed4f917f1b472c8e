"""Small hand-made scenarios for the simulator."""

import math
import random
from itertools import count

from benchmarks.harm.scenario import Scenario
from kvrouter_loadtest.engine import EngineConfig
from kvrouter_loadtest.reports.measures import Slo
from kvrouter_loadtest.simulator import Client, Fleet
from kvrouter_loadtest.workloads.workload import Session, Turn, Workload
from kvrouter_policies.goodput import Goodput

BLOCK = 256
TOP = Client(Slo(1, 0.05), priority=1)
USUAL = Client(Slo(3, 0.05))
BATCH = Client(Slo(120), priority=-1, max_wait=120)
NO_SLO = Client()


class Traffic:
    def __init__(self, seed=0):
        self.rng = random.Random(seed)
        self._ids = count()
        self._sessions, self._clients = [], []

    def prefix(self, tokens):
        return tuple(next(self._ids) for _ in range(tokens // BLOCK))

    def add(self, client, start, prompt, answer, prefix=(), turns=1):
        def turn():
            rest = [next(self._ids) for _ in range(math.ceil(prompt / BLOCK) - len(prefix))]
            return Turn(prompt, answer, (*prefix, *rest))

        self._sessions.append(Session(start, tuple(turn() for _ in range(turns))))
        self._clients.append(client)

    def poisson(self, client, rate, start, end, prompt, answer):
        """Lengths vary by half either way."""
        while (start := start + self.rng.expovariate(rate)) < end:
            lengths = (math.ceil(mean * self.rng.uniform(0.5, 1.5)) for mean in (prompt, answer))
            self.add(client, start, *lengths)

    def scenario(self, workers=2, disturbances=(), slowness=(), **engine):
        fleet = Fleet(EngineConfig(block_size=BLOCK, **engine), workers=workers)
        workload = Workload(tuple(self._sessions), BLOCK)
        return Scenario(fleet, workload, tuple(self._clients), tuple(slowness), tuple(disturbances))

    def play(self, *args, policy=Goodput, **options):
        return self.scenario(*args, **options).play(policy())


def of(played, client, since=0.0, until=math.inf):
    return [
        (each, outcome) for each, outcome in played if each is client and since <= outcome.arrival < until
    ]


def ttfts(played):
    return sorted(outcome.ttft if outcome.served else math.inf for _, outcome in played)


def refused(played):
    return sum(not outcome.served for _, outcome in played)


def sent_between(simulation, start, end):
    """A list that will hold how many requests each worker got in that time."""
    counts = []

    def note(sign):
        now = [sign * worker.counters.legs["whole"] for worker in simulation.workers]
        counts[:] = map(sum, zip(counts or [0] * len(now), now, strict=True))

    simulation.clock.call_at(start, lambda: note(-1))
    simulation.clock.call_at(end, lambda: note(1))
    return counts
