"""Loads on which a scheduler can do worse than round robin, in the simulator."""

from dataclasses import replace

import pytest

from benchmarks.harm.scenario import attainment
from kvrouter import SLO
from kvrouter.vllm.metrics import Report
from kvrouter_loadtest.engine import SpeculativeConfig
from kvrouter_loadtest.reports.measures import Slo
from kvrouter_loadtest.simulator import Client
from kvrouter_loadtest.simulator.disturbances import FalseReport, ForeignLoad, Join
from kvrouter_policies.balance import RoundRobin
from kvrouter_policies.goodput import Goodput
from tests.routing.core import Core
from tests.routing.traffic import BATCH, NO_SLO, TOP, USUAL, Traffic, of, refused, sent_between, ttfts
from tests.support.stage import ids


def test_a_burst_of_small_requests_goes_as_fast_as_the_workers_can_take_it():
    traffic, client = Traffic(), Client(Slo(0.5), max_wait=20)
    for number in range(2000):
        traffic.add(client, number / 2000, 100, 1)
    ours, rival = (traffic.play(slowness=[2, 2], policy=policy) for policy in (Goodput, RoundRobin))
    assert refused(ours) == 0
    assert ttfts(ours)[-1] < 1.1 * ttfts(rival)[-1]


@pytest.mark.parametrize("first", [NO_SLO, USUAL])
def test_a_wait_for_memory_is_not_kept_as_a_limit_on_slots(first):
    traffic, later = Traffic(), replace(USUAL)
    for _ in range(6):
        traffic.add(first, 0, 4000, 300)
    for _ in range(32):
        traffic.add(later, 8, 50, 300)
    assert ttfts(of(traffic.play(1, cache_tokens=18_000), later))[-1] < 1.5


def test_a_late_request_goes_before_a_lower_class():
    traffic = Traffic()
    for _ in range(160):
        traffic.add(BATCH, 0, 8000, 1)
    traffic.add(TOP, 1, 30_000, 1)
    alone = Traffic()
    alone.add(TOP, 0, 30_000, 1)
    assert 1 < ttfts(alone.play())[0] > ttfts(of(traffic.play(), TOP))[0] / 3


@pytest.mark.parametrize("prompt", [500, 8000, 60_000])
def test_a_flood_with_no_slo_does_not_make_a_higher_class_miss(prompt):
    traffic = Traffic()
    traffic.poisson(TOP, 4, 0, 12, 100, 5)
    for _ in range(600_000 // prompt):
        traffic.add(NO_SLO, 2, prompt, 1)
    played = traffic.play()
    assert (attainment(of(played, TOP)), refused(played)) == (1, 0)


def test_a_flood_of_prefills_teaches_the_model_that_its_workers_are_slow():
    traffic = Traffic()
    for _ in range(30):
        traffic.add(NO_SLO, 1, 5000, 1)
    traffic.poisson(TOP, 4, 0, 12, 100, 1)
    assert attainment(of(traffic.play(1, slowness=[4]), TOP)) > 0.9


def test_a_flood_that_comes_first_leaves_room_for_a_configured_class():
    traffic, policy = Traffic(), Goodput()
    policy.on_config([SLO(), SLO(ttft=1, priority=1)])
    for _ in range(80):
        traffic.add(NO_SLO, 0, 8000, 1)
    traffic.poisson(TOP, 4, 1, 6, 100, 5)
    assert attainment(of(traffic.scenario().play(policy), TOP)) > 0.9


@pytest.mark.parametrize("client", [NO_SLO, USUAL, Client(Slo(30))])
@pytest.mark.parametrize("answer", [50, 300])
def test_a_lasting_queue_is_worth_one_prefill_on_a_new_worker(client, answer):
    traffic = Traffic()
    prefix = traffic.prefix(56_000)
    for _ in range(20):
        traffic.add(client, 0, 56_100, answer, prefix, turns=6000 // answer // 3)
    simulation = traffic.scenario(disturbances=[Join(1, 6)], max_num_seqs=8).build(Goodput())
    counts = sent_between(simulation, 16, 24)
    simulation.run()
    assert counts[1] >= sum(counts) / 4 > 0


@pytest.mark.parametrize("client", [NO_SLO, USUAL])
def test_a_new_worker_fills_up_with_answers_that_are_not_streamed(client):
    traffic, client = Traffic(), replace(client, streamed=False)
    for number in range(64):
        traffic.add(client, 0 if number < 40 else 3, 100, 3000)
    simulation = traffic.scenario(disturbances=[Join(1, 2.5)], max_num_seqs=32).build(Goodput())
    counts = sent_between(simulation, 2, 6)
    simulation.run()
    assert counts[1] >= 20


@pytest.mark.parametrize("report", [Report(0, 50), Report(500, 0, 1.0)])
def test_an_old_report_expires(report):
    traffic = Traffic()
    traffic.add(USUAL, 0, 100, 10)
    for _ in range(10):
        traffic.add(USUAL, 5, 100, 100)
    assert attainment(traffic.play(1, [FalseReport(0, 0.5, 60, report)])) == 1


def test_beside_another_clients_queue_the_router_keeps_its_turn():
    traffic = Traffic()
    traffic.poisson(USUAL, 4, 0, 20, 2000, 20)
    foreign = [ForeignLoad(0, 15, 20, 2000, 20)]
    ours, rival = (traffic.play(1, foreign, policy=policy) for policy in (Goodput, RoundRobin))
    assert refused(ours) == 0
    assert attainment(ours) >= attainment(rival) - 0.02


def test_requests_that_share_a_prefix_take_its_memory_once():
    traffic = Traffic()
    prefix = traffic.prefix(20_000)
    for _ in range(20):
        traffic.add(Client(Slo(3)), 0, 20_100, 300, prefix)
    assert attainment(traffic.play(1, cache_tokens=36_000)) == 1


def test_embeddings_overlap():
    core = Core("colocated")
    slo = SLO(ttft=0.5, tpot=0.05)
    calls = [
        core.submit(ids(6400, n), slo=slo, streamed=False, plain=False, generates=False) for n in range(30)
    ]
    assert all(call.plan for call in calls)


def test_embeddings_wait_for_a_streams_slack():
    core = Core("colocated")
    stream = core.decoding(ids(100, 1), only=0, slo=SLO(tpot=0.05))
    call = core.submit(ids(20_000), streamed=False, plain=False, generates=False)
    assert (call.plan, call.reasons) == (None, ("slack",))
    core.scheduler.progress(stream.plan.answer, 41)
    core.wait(0.3)
    assert call.plan


@pytest.mark.parametrize("slo", [None, SLO(ttft=30, tpot=0.05)])
def test_a_request_does_not_wait_for_a_cache_where_an_idle_worker_is_sooner(slo):
    core = Core("colocated", "colocated")
    core.cache(ids(4096), only=0)
    core.submit(ids(8192, seed=1), only=0, slo=slo)
    assert core.place(ids(4100), slo=slo) == [1]


def test_one_workers_limit_on_slots_is_expected_of_the_others_until_they_refute_it():
    core = Core("colocated", "colocated")
    crowded, other = core.workers
    for seed in range(8):
        core.decoding(ids(20, seed), only=0)
        core.decoding(ids(20, seed), only=1)
    assert other.slot_wait_seconds() == 0
    crowded.take_report(Report(running=8, waiting=8), 0)
    assert (crowded.slots, other.slots, other.slot_wait_seconds() > 0) == (8, None, True)
    other.take_report(Report(running=9), 0)
    assert other.slot_wait_seconds() == 0


def test_an_unstreamed_answer_whose_ttft_target_is_under_a_step_holds_up_nothing():
    core, slo = Core("colocated"), SLO(ttft=0.003, tpot=0.03)
    core.submit(ids(16), slo=slo, streamed=False)
    core.wait(0.002)
    assert core.submit(ids(8000, seed=1), slo=slo).plan.answer


def test_without_an_slo_a_burst_that_overflows_the_caches_is_spread_evenly():
    traffic = Traffic()
    for _ in range(400):
        traffic.add(NO_SLO, 0, traffic.rng.randrange(20, 360), 200)
    simulation = traffic.scenario(8, cache_tokens=5000).build(Goodput())
    simulation.run()
    counts = [worker.counters.legs["whole"] for worker in simulation.workers]
    assert max(counts) < 1.3 * min(counts)


def test_streams_that_cannot_be_split_teach_their_workers_tokens_a_step():
    traffic = Traffic()
    traffic.poisson(replace(USUAL, plain=False), 10, 0, 4, 100, 100)
    drafter = SpeculativeConfig(2, synthetic_acceptance_rates=(1.0, 1.0))
    simulation = traffic.scenario(1, speculative_config=drafter).build(Goodput())
    simulation.run()
    assert simulation.workers[0].tokens_per_step == pytest.approx(3, abs=0.2)
