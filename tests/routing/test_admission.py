"""New conversations wait while those under way are being evicted, and at no other time."""

import random
from dataclasses import replace
from functools import cache
from itertools import count, islice

import pytest

from kvrouter import SLO, Refuse
from kvrouter.vllm.kv_events import Cleared
from kvrouter_loadtest.engine import EngineConfig
from kvrouter_loadtest.reports.measures import Slo, summarize
from kvrouter_loadtest.simulator import Fleet, Simulation
from kvrouter_loadtest.simulator.baselines import LlmD
from kvrouter_loadtest.simulator.disturbances import Drain
from kvrouter_loadtest.workloads.workload import Session, Turn, Workload
from kvrouter_policies.goodput import Goodput
from kvrouter_policies.goodput.reasons import Reason
from tests.routing.core import Core
from tests.support.stage import ids

TARGETS = SLO(ttft=0.1)
BLOCK = 512


def serve(core, request):
    while not (request.plan and request.plan.answer):
        plan = request.plan
        if plan:
            plan.prefill.flight.timed = False
            core.scheduler.prefilled(plan)
            core.scheduler.release(request)
            core.scheduler.submit(request, core.outcomes.append)
        else:
            core.wait(0.05)
    request.plan.answer.flight.timed = False
    core.scheduler.release(request, completed=True)
    core.scheduler.end(request)


class Agents:
    """Eight conversations of 8,000 tokens or more, on a worker that keeps 50,000."""

    def __init__(self, slo=TARGETS, evicted=True):
        self.core = Core("colocated")
        self.core.workers[0].cache.capacity_tokens = 50_000 if evicted else 500_000
        self._slo = slo
        self._evicted = evicted
        self._prompts = [ids(8000, seed) for seed in range(8)]
        self._seeds = count(100)
        self.work(rounds=6)

    def work(self, rounds=1):
        for _ in range(rounds):
            for prompt in self._prompts:
                prompt += ids(100, next(self._seeds))
                if self._evicted:
                    self.core.workers[0].cache.apply(Cleared())
                request = self.core.submit(prompt, slo=self._slo)
                assert request.reason != Reason.NEW_CONVERSATION or not request.continues
                serve(self.core, request)
                self.core.wait(1)

    def newcomer(self, seed, tokens=8000, slo=TARGETS):
        request = self.core.submit(ids(tokens, seed), slo=slo)
        self.core.wait(0.15)
        return request


def is_held(request):
    return request.reason == Reason.NEW_CONVERSATION and request.plan is None


def test_a_new_conversation_waits_beside_an_idle_worker_and_running_ones_pass_it():
    agents = Agents()
    held = agents.newcomer(50, slo=replace(TARGETS, max_wait=1000))
    agents.work()
    assert is_held(held) and not agents.core.workers[0].in_flight
    assert agents.core.scheduler.waiting_by_reason() == {"new conversation": 1}


@pytest.mark.parametrize(
    ("fleet", "newcomer"),
    [
        ({"evicted": False}, {}),
        ({"slo": SLO()}, {"slo": SLO()}),
        ({"slo": SLO(ttft=5)}, {"slo": SLO(ttft=5)}),
        ({}, {"tokens": 500}),
        ({}, {"slo": SLO(ttft=0.1, priority=1)}),
    ],
    ids=["nothing is evicted", "no SLO", "turns are in time", "a short chat", "a higher class"],
)
def test_none_waits_otherwise(fleet, newcomer):
    assert Agents(**fleet).newcomer(50, **newcomer).plan


def test_they_begin_in_order_of_their_first_tries():
    agents = Agents()
    core = agents.core
    early = agents.newcomer(50, slo=replace(TARGETS, max_wait=0.2))
    refusal = core.outcomes[-1]
    assert isinstance(refusal, Refuse) and refusal.reason == Reason.NEW_CONVERSATION
    core.scheduler.end(early)
    patient = replace(TARGETS, max_wait=1000)
    later = [agents.newcomer(seed, slo=patient) for seed in (51, 52)]
    retry = agents.newcomer(50, slo=patient)
    waiting = [*later, retry]
    begun = []
    while waiting:
        core.wait(0.5)
        for request in [each for each in waiting if each.plan]:
            waiting.remove(request)
            begun.append((request.decided_at, request))
            serve(core, request)
    assert [request for _, request in sorted(begun, key=lambda pair: pair[0])] == [retry, *later]


def test_retry_after_grows_with_the_line_and_with_a_lull():
    agents = Agents()
    hasty = replace(TARGETS, max_wait=0.2)

    def told(seed):
        request = agents.newcomer(seed, slo=hasty)
        agents.core.scheduler.end(request)
        return agents.core.outcomes[-1].retry_after

    waits = [told(seed) for seed in range(50, 62)]
    assert waits == sorted(waits) and waits[-1] > waits[-2] + 5
    agents.work(rounds=2)
    assert told(50) > waits[0] + 10


def test_a_request_with_no_target_waits_and_is_never_refused():
    agents = Agents()
    held = agents.newcomer(50, slo=SLO(max_wait=1))
    agents.work(rounds=2)
    assert is_held(held) and held in agents.core.scheduler.waiting


def test_a_client_that_leaves_gives_up_its_place():
    agents = Agents()
    gone = agents.newcomer(50, slo=replace(TARGETS, max_wait=1000))
    agents.core.scheduler.end(gone)
    held = agents.newcomer(51, slo=replace(TARGETS, max_wait=1000))
    agents.core.wait(100)
    assert held.plan and not gone.plan


FLEET = Fleet(EngineConfig(block_size=512, cache_tokens=200_000), workers=2)
AGENTS_SLO = Slo(1.0, 0.05)


def agent_traffic(starts_per_second, seconds):
    rng = random.Random(1)
    block_ids = count()
    sessions = []
    start = 0.0
    while start < seconds:
        blocks = list(islice(block_ids, rng.randint(40, 70)))
        turns = []
        for _ in range(14):
            blocks += islice(block_ids, rng.randint(1, 3))
            turns.append(Turn(len(blocks) * BLOCK, 50, tuple(blocks), rng.uniform(4, 12)))
        sessions.append(Session(start, tuple(turns)))
        start += rng.expovariate(starts_per_second)
    return Workload(tuple(sessions), BLOCK)


@cache
def played(policy, starts_per_second):
    simulation = Simulation(agent_traffic(starts_per_second, 700), FLEET, policy(), AGENTS_SLO)
    conversations = simulation.run().conversations
    turns = [turn for each in conversations for turn in each.turns if turn.served]
    return summarize(turns, AGENTS_SLO), conversations, simulation.replicas[0].scheduler.reasons.requests


def test_an_overloaded_fleet_keeps_its_hits_and_breaks_off_no_conversation():
    ours, conversations, _ = played(Goodput, 0.2)
    theirs, _, _ = played(LlmD, 0.2)
    assert theirs.attainment < 0.3 and theirs.hit_rate < 0.3
    assert ours.attainment > 0.65 and ours.hit_rate > 0.65
    assert any(each.gave_up for each in conversations)
    assert not any(each.broken_off for each in conversations)


def test_a_fleet_below_its_limit_holds_no_conversation():
    summary, _, reasons = played(Goodput, 0.05)
    assert summary.hit_rate > 0.8 and not reasons[Reason.NEW_CONVERSATION]


def test_a_drained_workers_conversations_come_from_its_tier():
    engine = replace(FLEET.engine, kv_offloading_size=100)

    def computed_tokens(shares_tiers):
        fleet = Fleet(engine, workers=2, shares_tiers=shares_tiers)
        simulation = Simulation(agent_traffic(0.1, 60), fleet, Goodput(), AGENTS_SLO)
        Drain(0, at=70).arrange(simulation)
        copies = simulation.run().copies
        return copies, sum(worker.engine.counters.computed_tokens for worker in simulation.workers)

    no_copies, without = computed_tokens(False)
    copies, shared = computed_tokens(True)
    assert no_copies == 0 and copies > 0
    assert without - shared > 20_000 * copies
