"""The default policy's five rules, as seeded properties in the simulator."""

import math
import random
from dataclasses import replace
from statistics import median

import pytest

from benchmarks.harm.generator import Generated
from benchmarks.harm.scenario import attainment
from kvrouter import SLO
from kvrouter.fleet.latency import Work
from kvrouter.scheduling import queue
from kvrouter.vllm.metrics import Report
from kvrouter_loadtest.reports.measures import Slo
from kvrouter_loadtest.simulator import Client
from kvrouter_loadtest.simulator.disturbances import FalseReport, Join, Stall
from kvrouter_policies.goodput import Goodput
from kvrouter_policies.goodput.reasons import Reason
from tests.routing.core import Core
from tests.routing.traffic import BATCH, NO_SLO, TOP, USUAL, Traffic, of, refused, sent_between, ttfts
from tests.support.scripted import token
from tests.support.stage import chat, ids, raw_post, until

SEEDS = range(3)


# 1. No idle worker beside a waiting request.


def test_a_request_waits_only_for_a_named_reason_and_beside_an_idle_worker_only_for_its_cache():
    held = 0
    for seed in range(2000, 2008):
        # With workers of one speed, an idle one is never too slow for a target that a busy one meets.
        simulation = replace(Generated(seed).as_drawn(), slowness=()).build(Goodput())
        scheduler = simulation.replicas[0].scheduler
        idle_for = dict.fromkeys(simulation.workers, 0)

        def check(simulation=simulation, scheduler=scheduler, idle_for=idle_for, seed=seed):
            nonlocal held
            for worker in idle_for:
                idle_for[worker] = 0 if worker.in_flight else idle_for[worker] + 1
            for request in scheduler.waiting:
                held += 1
                assert request.reason in set(Reason), seed
                if simulation.clock.now - request.arrival > 0.2 and request.reason != Reason.QUEUE:
                    best_hit = max(worker.cached_tokens(request) for worker in request.workers)
                    for worker in request.workers:
                        assert idle_for[worker] < 4 or worker.cached_tokens(request) < best_hit, seed

        for tick in range(1200):
            simulation.clock.call_at(0.05 * tick, check)
        simulation.run()
    assert held > 1000


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_refused_while_a_worker_has_time_to_spare(seed):
    traffic, client = Traffic(seed), Client(Slo(1, 0.05), max_wait=5)
    traffic.poisson(client, 40, 0, 15, 4000, 20)
    simulation = traffic.scenario(3).build(Goodput())
    could_take = []

    def protects_a_stream(worker):
        now = simulation.clock.now
        return any((each.first_token_at or now) - each.request.arrival <= 1 for each in worker.flights)

    def note(outcome):
        if not outcome.served:
            workers = simulation.workers
            could_take.append(not all(each.backlog_seconds() or protects_a_stream(each) for each in workers))

    simulation.run(note)
    assert len(could_take) > 20
    assert not any(could_take)


# 2. Facts before guesses.


def barely_trained(rng, workers):
    """A few timings of small requests, each up to three times off."""
    core = Core(*["colocated"] * workers)
    for _ in range(rng.randrange(1, 12)):
        work = Work(1, 20, 200, steps := rng.choice([1, 8]), 30 * steps, steps)
        rng.choice(core.workers).ledger.latency.observe(work, 0.01 * steps * 3 ** rng.uniform(-1, 1), 0)
    return core


@pytest.mark.parametrize("slo", [None, SLO(ttft=30, tpot=0.2)])
def test_a_barely_trained_model_keeps_siblings_together(slo):
    for seed in range(50):
        core = barely_trained(random.Random(seed), 4)
        siblings = [core.submit(ids(8000) + ids(30, n), slo=slo) for n in range(1, 5)]
        assert len({each.plan.answer.worker for each in siblings if each.plan}) == 1, seed


@pytest.mark.parametrize("slo", [None, SLO(ttft=30, tpot=0.2)])
def test_a_hit_outranks_a_difference_within_the_models_error(slo):
    for seed in range(50):
        rng = random.Random(seed)
        core = barely_trained(rng, 2)
        holder, other = core.workers
        core.cache(ids(256), only=0)
        holder.ledger.latency.slowness = 1 + 0.9 * rng.random() * holder.prediction_error
        other.ledger.latency.slowness = 1
        assert core.place(ids(300), slo=slo) == [0], seed


@pytest.mark.parametrize(("max_tokens", "chosen"), [(None, 1), (2, 0)])
def test_a_hit_is_not_given_up_for_an_answer_that_max_tokens_rules_out(max_tokens, chosen):
    core = Core("colocated", "colocated")
    core.cache(ids(2000), only=0)
    core.decoding(ids(200_000, 1), only=0)
    assert core.place(ids(2001), max_tokens=max_tokens) == [chosen]


# 3. It forgets.

DISTURBANCES = {
    "overload": [],
    "stall": [Stall(0, 5, 15)],
    "false queue": [FalseReport(0, 5, 15, Report(300, 500, 1.0))],
    "join": [Join(0, 20)],
}


@pytest.mark.parametrize("kind", DISTURBANCES)
@pytest.mark.parametrize("client", [USUAL, NO_SLO], ids=["slo", "none"])
@pytest.mark.parametrize("seed", range(2))
def test_30_seconds_after_a_disturbance_it_behaves_as_a_fresh_router(kind, client, seed):
    def later(disturbed):
        traffic = Traffic(seed)
        traffic.poisson(client, 8, 50, 70, 3000, 150)
        traffic.poisson(client, 8, 0 if disturbed else 45, 50, 3000, 150)
        if disturbed and kind == "overload":
            traffic.poisson(replace(client, max_wait=5), 60, 5, 12, 3000, 150)
        scenario = traffic.scenario(3, DISTURBANCES[kind] if disturbed else [], max_num_seqs=32)
        simulation = scenario.build(Goodput())
        counts = sent_between(simulation, 50, 70)
        outcomes = simulation.run().outcomes
        return of(zip(simulation.sent_by, outcomes, strict=True), client, 50), counts

    (fresh, _), (played, counts) = later(False), later(True)
    assert attainment(played) >= attainment(fresh) - 0.02
    assert median(ttfts(played)) < 1.15 * median(ttfts(fresh))
    assert min(counts) > 0.7 * sum(counts) / 3


# 4. One request cannot close a worker.

HOGS = {
    "a TPOT that only an empty worker meets": (Client(Slo(3, 0.0095)), 100, 4000),
    "an ITL of barely a step": (Client(Slo(3, itl=0.012)), 100, 4000),
    "a prompt that never fits": (Client(Slo(100, 0.05)), 95_000, 10),
    "a long prompt that cannot be sliced": (Client(Slo(100, 0.05), plain=False), 20_000, 10),
}


@pytest.mark.parametrize("kind", HOGS)
@pytest.mark.parametrize("copies", [1, 30])
@pytest.mark.parametrize("seed", range(2))
def test_one_request_or_one_senders_cannot_close_a_worker(kind, copies, seed):
    traffic, other = Traffic(seed), Client(Slo(200 if "prompt" in kind else 3, 0.05))
    traffic.add(replace(other), 0, 10_000, 2500)
    client, prompt, answer = HOGS[kind]
    for _ in range(copies):
        traffic.add(client, 1, prompt, answer)
    traffic.poisson(other, 5, 2, 10, 2000, 100)
    played = of(traffic.play(1, cache_tokens=100_000), other)
    assert (median(ttfts(played)) < 1, refused(played)) == (True, 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_report_cannot_close_a_worker(seed):
    traffic = Traffic(seed)
    traffic.poisson(USUAL, 5, 0, 15, 2000, 100)
    rng = traffic.rng
    report = Report(rng.choice([0, 1, 5000]), rng.choice([0, 1, 5000]), rng.choice([0.0, 1.0]))
    assert attainment(traffic.play(1, [FalseReport(0, 2, math.inf, report)])) > 0.95


@pytest.mark.parametrize("slo", [SLO(), SLO(tpot=0.05), SLO(ttft=300, tpot=0.05)])
@pytest.mark.parametrize("hung", [1, 3])
def test_requests_that_hang_do_not_close_their_worker(slo, hung):
    core = Core("colocated", "colocated")
    for number in range(hung):
        core.submit(ids(100, number), only=0, slo=slo)
    core.wait(20)
    for number in range(20):
        queued = core.submit(ids(4000, 10 + number), slo=slo)
        queued.plan.answer.flight.timed = False
        core.scheduler.progress(queued.plan.answer, 200)
    assert core.workers[0].in_flight >= 8


def test_another_clients_queue_does_not_cut_a_prompt_into_single_blocks():
    core = Core("colocated")
    core.scheduler.set_slos([SLO(ttft=1)])
    core.workers[0].take_report(Report(running=8, waiting=20), 0)
    assert core.submit(ids(4000)).plan.answer


def test_a_request_that_waits_for_memory_is_not_claimed_from_other_replicas():
    core = Core("colocated")
    core.decoding(ids(500_000, 1), only=0)
    large = core.submit(ids(100_000), slo=SLO(ttft=100))
    assert (large.reasons, core.scheduler.claims(core.workers[0])) == (("memory",), [])


# 5. Priority holds.

FLOODS = {
    "batch": BATCH,
    "no slo": NO_SLO,
    "not streamed": replace(NO_SLO, streamed=False),
    "tight but lower": Client(Slo(0.5, 0.02), priority=-1),
}


@pytest.mark.parametrize("kind", FLOODS)
@pytest.mark.parametrize("seed", SEEDS)
def test_no_flood_makes_a_higher_class_miss(kind, seed):
    traffic, top = Traffic(seed), replace(TOP, slo=Slo(1, 0.05, itl=0.15))
    traffic.poisson(top, 3, 0, 20, 1000, 100)
    prompt, answer = [(500, 400), (6000, 100), (30_000, 20)][seed]
    traffic.poisson(FLOODS[kind], 150_000 / (prompt + 4 * answer), 2, 12, prompt, answer)
    assert attainment(of(traffic.play(), top)) >= 0.97


@pytest.mark.parametrize("engine", [{"max_num_seqs": 8}, {"cache_tokens": 60_000}], ids=["slots", "memory"])
def test_long_answers_of_a_lower_class_leave_room_for_a_higher_one(engine):
    traffic = Traffic()
    traffic.poisson(TOP, 1, 0, 60, 1000, 50)
    for number in range(60):
        traffic.add(BATCH, 1 + number / 2, 6000, 1000)
    assert attainment(of(traffic.play(1, **engine), TOP, since=25)) > 0.9


def test_a_lower_class_does_not_spend_the_slack_that_a_higher_one_waits_for():
    core, top = Core("colocated"), SLO(ttft=5, tpot=0.03, priority=1)
    core.decoding(ids(100, 1), only=0, slo=top)
    held = core.submit(ids(12_000, 2), slo=top, plain=False)
    lower = core.submit(ids(20, 3), slo=SLO(priority=-1))
    assert (held.reasons, lower.reasons, lower.plan) == (("slack",), ("queue",), None)


def test_a_resumed_stream_is_paced_but_does_not_wait_behind_new_requests():
    core, slo = Core("colocated"), SLO(ttft=0.01, tpot=0.05)
    core.decoding(ids(100, 1), only=0, slo=SLO(itl=0.1))
    blocker = core.submit(ids(2500, 2), slo=SLO(ttft=5), plain=False)
    core.submit(ids(15_000, 3), slo=SLO(ttft=5), plain=False)
    new, rest = core.submit(ids(9000, 4), slo=SLO(ttft=5)), core.submit(ids(9000, 5), slo=slo, resumed=True)
    for queued in [flight.request for flight in core.workers[0].flights if flight.first_token_at is None]:
        core.scheduler.end(queued)
    assert blocker.plan is None
    assert (bool(rest.plan.prefill), new.plan) == (True, None)


async def test_an_adapters_flood_is_paced_for_its_base_models_streams(stage):
    async def streams(exchange):
        exchange.start_stream()
        if exchange.json["model"] == "m":
            exchange.write(token())
        await exchange.stall()

    worker = await stage.worker(streams)
    worker.models.append({"id": "lora", "root": "/lora", "parent": "m"})
    router = await stage.router(worker)
    clients = [await router.connect(raw_post(chat(stream=True), "x-slo-tpot-ms: 50"))]
    await until(lambda: worker.requests)
    for number in range(5):
        clients.append(await router.connect(raw_post(chat(f"{number}" * 60_000, model="lora", stream=True))))
    await until(lambda: router.metric("kvrouter_waiting_requests"))


def test_a_flood_that_fills_the_queue_leaves_places_for_higher_classes(monkeypatch):
    monkeypatch.setattr(queue, "MAX_WAITING", 5)
    core = Core("colocated")
    core.decoding(ids(600_000, 1), only=0, slo=SLO(ttft=1))
    slos = [SLO()] * 7 + [SLO(ttft=1), SLO(priority=1), SLO(ttft=1, priority=-1)]
    waits = [core.submit(ids(100), slo=slo) in core.scheduler.waiting for slo in slos]
    assert waits == [True] * 5 + [False, False, True, True, False]
