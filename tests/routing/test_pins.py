"""Workers that both pin and read must not wait on each other."""

import random

from kvrouter import Policy, Send
from kvrouter_loadtest.engine import EngineConfig
from kvrouter_loadtest.generators import RandomShape, generate
from kvrouter_loadtest.reports.measures import Slo
from kvrouter_loadtest.simulator import Fleet, simulate
from tests.routing.core import Core
from tests.support.stage import ids


class Pairs(Policy):
    def __init__(self, pairs):
        self.pairs = iter(pairs)

    def schedule(self, waiting, now):
        for request in waiting:
            prefiller, decoder = next(self.pairs)
            yield Send(request, request.decoders[decoder], request.prefillers[prefiller])


def test_a_worker_with_pins_is_given_no_read_until_they_are_read():
    core = Core("any", "any", policy=Pairs([(0, 1), (1, 0), (1, 0)]))
    first = core.submit(ids(1000, 1))
    assert core.place(ids(1000, 2)) == [0]
    core.scheduler.prefilled(first.plan)
    core.scheduler.progress(first.plan.answer, 1)
    assert core.place(ids(1000, 3)) == [1, 0]


def test_at_most_half_of_the_memory_is_pinned():
    core = Core("any", "any", policy=Pairs([(0, 1)] * 3))
    assert [core.place(ids(100_000, seed)) for seed in range(3)] == [[0, 1], [0, 1], [1]]


def test_crossing_transfers_in_small_caches_all_finish():
    rng = random.Random(0)
    crossing = Pairs(rng.sample((0, 1), 2) for _ in range(100))
    fleet = Fleet(EngineConfig(cache_tokens=4096), any=2)
    result = simulate(generate(RandomShape(3000, 8), 100, 1), fleet, crossing, Slo())
    assert result.splits > 0
    assert [outcome.served for outcome in result.outcomes] == [True] * 100
