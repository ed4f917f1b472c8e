"""The deciding core when a step gives an answer several tokens."""

import random

import pytest

from kvrouter import SLO
from kvrouter.dispatch.driver import Driver
from kvrouter.dispatch.retries import Retries
from kvrouter.scheduling.request import QueuedRequest
from kvrouter.vllm.metrics import Report
from kvrouter_loadtest.emulator import MODEL_NAME, emulated_fleet
from kvrouter_loadtest.engine import EngineConfig, SpeculativeConfig
from tests.routing.core import Core
from tests.support.stage import CHAT, COMPLETIONS, chat, ids, prompt_of

STEP = 0.03


def start(core, only=0, slo=None, streamed=True, tokens=100):
    prompt = prompt_of(ids(tokens, int(core.now * 1000)))
    request = QueuedRequest("m", prompt, core.now, slo or SLO(), streamed=streamed, plain=True)
    request.excluded = tuple(worker for worker in core.workers if worker is not core.workers[only])
    driver = Driver(request, core.scheduler, Retries(core.registry, core.clock), core.outcomes.append)
    driver.start()
    return driver


def serve(core, tokens, deltas, only=0, streamed=True, all_streamed=True):
    """Every step takes STEP."""
    driver = start(core, only, streamed=streamed)
    core.now += STEP + 0.007
    if streamed:
        driver.streamed(1)
    core.now += (deltas - 1) * STEP
    if streamed:
        driver.streamed(deltas - 1)
    driver.counted(tokens, all_streamed=streamed and all_streamed)
    driver.finished(served=True)


def taught(*tokens_per_step):
    core = Core(*["colocated"] * len(tokens_per_step))
    for _ in range(20):
        for number, each in enumerate(tokens_per_step):
            serve(core, 1 + 60 * each, 61, only=number)
    return core


@pytest.mark.parametrize("each", range(1, 9))
def test_one_answer_shows_the_tokens_of_a_step(each):
    core = Core("colocated")
    serve(core, 120, 1 + -(-119 // each))
    assert core.workers[0].tokens_per_step == pytest.approx(each, rel=0.03)


@pytest.mark.parametrize(("tokens", "deltas"), [(50, 50), (5, 4), (50, 49), (50, 60), (0, 9), (3, 1)])
def test_one_token_a_step_stays_exactly_one(tokens, deltas):
    core = Core("colocated")
    serve(core, tokens, deltas)
    assert core.workers[0].tokens_per_step == 1


@pytest.mark.parametrize("each", [1, 3])
@pytest.mark.parametrize(("tokens", "deltas"), [(10**9, 50), (4000, 500), (500, 500), (1, 1), (2, 2), (9, 2)])
def test_a_wild_or_short_answer_does_not_mislead(each, tokens, deltas):
    core = Core("colocated")
    for _ in range(2):
        serve(core, 1 + 60 * each, 61)
    serve(core, tokens, deltas)
    assert core.workers[0].tokens_per_step == pytest.approx(each, rel=0.01)


def test_hidden_reasoning_is_not_taken_for_speculation():
    core = Core("colocated")
    serve(core, 200, 50, all_streamed=False)
    assert core.workers[0].tokens_per_step == 1


def test_a_worker_takes_after_its_model_until_its_own_process_has_streamed():
    core = Core("colocated", "colocated")
    serve(core, 120, 41)
    assert [worker.tokens_per_step for worker in core.workers] == [3, 3]
    serve(core, 120, 120, only=1)
    assert [worker.tokens_per_step for worker in core.workers] == [3, 1]
    core.workers[0].take_report(Report(started=7.0), 0)
    assert [worker.tokens_per_step for worker in core.workers] == [1, 1]


def test_real_steps_are_timed_on_workers_that_differ():
    core = taught(4, 1)
    assert [worker.step_seconds() for worker in core.workers] == pytest.approx([STEP, STEP], rel=0.1)
    assert {core.place(ids(100, seed))[0] for seed in range(4)} == {0}


def test_a_streams_tokens_are_seldom_overestimated():
    core, rng = Core("colocated"), random.Random(0)
    over, estimated, true = 0, 0, 0
    for _ in range(200):
        tokens = 1 + sum(rng.randint(1, 5) for _ in range(100))
        estimate = core.workers[0].ledger.latency.acceptance.least_tokens(101)
        over += estimate > tokens
        estimated += estimate
        true += tokens
        serve(core, tokens, 101)
    assert over <= 30 and estimated > 0.88 * true


@pytest.mark.parametrize("streams", [0, 1, 20])
def test_an_unstreamed_answers_progress_is_estimated_with_or_without_streams(streams):
    core = Core("colocated")
    for _ in range(20):
        serve(core, 181, 61, streamed=False)
    for _ in range(streams):
        serve(core, 181, 61)
    start(core, streamed=False)
    core.now += 100 * STEP
    (worker,) = core.workers
    (flight,) = worker.flights
    assert flight.generated_tokens == pytest.approx(300, rel=0.1)
    assert worker.step_seconds() / worker.tokens_per_step == pytest.approx(STEP / 3, rel=0.1)


def test_the_wait_for_a_slot_counts_steps():
    core = taught(4)
    (worker,) = core.workers
    start(core).streamed(1)
    for _ in range(3):
        worker.ledger.reconcile(Report(running=1, waiting=1), kv_tokens=None, own_requests=2)
    assert worker.slot_wait_seconds() == pytest.approx(worker.mean_output_tokens / 4 * STEP, rel=0.1)


@pytest.mark.parametrize(("slo", "whole"), [(SLO(tpot=0.025), True), (SLO(tpot=0.025, itl=0.1), False)])
def test_a_tpot_target_is_about_tokens_and_an_itl_target_about_steps(slo, whole):
    core = taught(4)
    stream = start(core, slo=slo)
    core.now += STEP
    stream.streamed(1)
    core.now += 100 * STEP
    stream.streamed(100)
    plan = core.submit(ids(20_000, 1), slo=SLO(ttft=30, tpot=0.025)).plan
    assert bool(plan.answer) == whole


def test_a_stream_is_protected_though_its_steps_are_longer_than_its_tpot():
    core = taught(4)
    start(core, slo=SLO(tpot=0.025)).streamed(3)
    plan = core.submit(ids(20_000, 1), slo=SLO(ttft=30)).plan
    assert plan.prefill and not plan.answer


@pytest.mark.parametrize("each", range(1, 9))
async def test_the_logged_tokens_are_the_workers_own_count(stage, each):
    config = EngineConfig(speculative_config=SpeculativeConfig(7, synthetic_acceptance_length=each))
    fleet = await stage.stack.enter_async_context(emulated_fleet(1, config, speed=20))
    router = await stage.router(*fleet.workers, slo_tpot_ms=10_000)
    fields = {"model": MODEL_NAME, "max_tokens": 120}
    streamed = await router.post(COMPLETIONS, json={"prompt": ids(50), "stream": True, **fields})
    assert streamed.text.count('"text"') == 1 + -(-119 // each)
    await router.post(CHAT, json=chat(stream=True, stream_options={"include_usage": True}, **fields))
    await router.post(CHAT, json=chat(**fields))

    records = (await router.get(f"{router.operator_url}/admin/requests")).json()
    assert [(record["output_tokens"], record["met_slo"]) for record in records] == [(120, True)] * 3
    (worker,) = (await router.status())["workers"]
    assert worker["tokens_per_step"] == pytest.approx(each, rel=0.03)


async def test_a_stream_meets_a_tpot_target_that_is_shorter_than_its_steps(stage):
    """Steps take about 120 ms, and give 8 tokens."""
    config = EngineConfig(speculative_config=SpeculativeConfig(7, synthetic_acceptance_length=8))
    fleet = await stage.stack.enter_async_context(emulated_fleet(1, config, speed=0.055))
    router = await stage.router(*fleet.workers, slo_tpot_ms=100)
    await router.complete(ids(10), model=MODEL_NAME, max_tokens=81, stream=True)
    assert await router.metric("kvrouter_requests_total", slo="met") == 1
