"""Calibration: the fit on exact times, the probes on an emulated worker, and the file."""

import argparse
import asyncio
import json

import httpx
import pytest

from benchmarks.checks.live_worker import Call, on_model, on_worker, questions
from kvrouter.errors import InputError
from kvrouter_loadtest.commands.calibrate import configure
from kvrouter_loadtest.commands.options.engine import add_engine_options, engine_from
from kvrouter_loadtest.emulator import emulated_fleet
from kvrouter_loadtest.engine import GPUS, MODELS, EngineConfig
from kvrouter_loadtest.engine.calibration.fit import Decode, Prefill, fit
from kvrouter_loadtest.engine.calibration.probes import budget_from_stalls, steady_step
from kvrouter_loadtest.engine.calibration.procedure import calibrate, show
from kvrouter_loadtest.engine.calibration.worker import LiveWorker
from tests.support.command import kvrouter

PROFILE = {
    "version": 1,
    "model": "org/model",
    "max_model_len": 4096,
    "kv_bytes_per_token": 1000,
    "block_size": 16,
    "cache_tokens": 8000,
    "max_num_batched_tokens": 2048,
    "max_num_seqs": 128,
    "tensor_parallel_size": 2,
    "step_seconds": {
        "per_step": 0.01,
        "weight_read": 0,
        "linear_per_token": 0.001,
        "other_per_token": 0,
        "per_pair": 0,
        "per_context_token": 0,
        "per_sequence": 0.002,
    },
}


def parse(add_options, *flags):
    parser = argparse.ArgumentParser()
    add_options(parser)
    return parser.parse_args(list(map(str, flags)))


def call(start, length, output_tokens, token=1):
    return Call(start, [token] * length, output_tokens)


@pytest.mark.parametrize(
    "truth",
    [EngineConfig(), EngineConfig(MODELS["Llama-3.1-70B"], GPUS["A100-80GB"], tensor_parallel_size=4)],
)
def test_the_fit_predicts_steps_that_it_never_saw(truth):
    probes = [
        Prefill(n, 0, 0.02 + on_model(truth, [call(0, n, 1)])[0].ttft)
        for n in (16, 128, 512, 2048, 8192, 32768)
    ]
    probes.append(
        Prefill(512, 16384, 0.02 + on_model(truth, [call(0, 16384, 1), call(99, 16896, 1)])[1].ttft)
    )
    for batch, context in ((1, 16), (16, 16), (128, 16), (2, 8192), (16, 4096)):
        probes.append(steady_step(on_model(truth, [call(0, context, 64, n) for n in range(batch)]), context))
    best = fit(probes, truth.max_num_batched_tokens)
    assert best.request_seconds == pytest.approx(0.02, rel=0.1)
    for mixed_step in ((1064, 4e6, 300_000, 65), (300, 1e4, 50_000, 200), (5, 0, 400_000, 5)):
        assert best.costs.step(*mixed_step) == pytest.approx(truth.costs.step(*mixed_step), rel=0.05)


def test_no_cost_is_fitted_below_zero():
    costs = fit([Decode(1, 10, 0.02), Decode(1, 1000, 0.01), Prefill(100, 0, 0.1)], 2048).costs
    assert costs.per_context_token == 0


def test_a_slow_hit_is_not_blamed_on_the_front_end():
    probes = [Prefill(n, 0, n / 100) for n in (16, 128, 1024)] + [Prefill(256, 768, 5.0), Decode(1, 28, 0.1)]
    assert fit(probes, 2048).request_seconds_per_token == 0


@pytest.mark.parametrize("budget", [1024, 2048, 8192, 16384])
def test_stalls_show_the_step_budget(budget):
    config = EngineConfig(max_num_batched_tokens=budget)
    answer, prefill = on_model(config, [call(0, 16, 100), call(0.1, 30720, 1, token=2)])
    assert budget_from_stalls(answer, prefill, 30720, config.costs.step(1, 0, 16)) == budget


def test_a_batch_over_the_workers_limit_is_not_timed():
    outcomes = on_model(EngineConfig(max_num_seqs=4), [call(0, 16, 32, n) for n in range(8)])
    assert steady_step(outcomes, 16) is None


async def test_calibrating_an_emulated_worker(tmp_path, capsys):
    path = tmp_path / "profile.json"
    async with emulated_fleet(1, EngineConfig(block_size=16, cache_tokens=4096), events=None) as fleet:
        args = parse(configure, fleet.urls[0], "--output", path, "--json", "--max-num-batched-tokens", 8192)
        show(args, await calibrate(args.url, None, args, patience=0.02))
    result = json.loads(capsys.readouterr().out)
    assert result["profile"] == json.loads(path.read_text())
    assert {probe["name"].split()[0] for probe in result["probes"]} == {"Prefill", "Decode"}
    assert "cannot be used for splits" in result["warnings"][0]
    config = engine_from(parse(add_engine_options, "--profile", path))
    assert (config.block_size, config.num_blocks, config.max_num_batched_tokens) == (16, 255, 8192)


async def test_the_check_sees_an_emulated_workers_hits():
    calls, config = questions(20, rate=1, seed=0), EngineConfig()
    async with emulated_fleet(1, config, events=None, speed=100) as fleet:
        worker = await LiveWorker.examine(fleet.urls[0])
        live = [(await on_worker(worker, [Call(0, each.prompt, 2)]))[0].cached_tokens for each in calls]
    assert live == [outcome.cached_tokens for outcome in on_model(config, calls)]
    assert any(live)


async def test_a_busy_or_absent_worker_is_refused():
    async with emulated_fleet(1, events=None) as fleet:
        url = fleet.urls[0]
        answer = asyncio.create_task((await LiveWorker.examine(url)).ask([1000], 10_000))
        while not fleet.workers[0].engine.num_running:
            await asyncio.sleep(0.01)
        with pytest.raises(InputError, match="serving 1 other"):
            await LiveWorker.examine(url)
        answer.cancel()
        with pytest.raises(InputError, match="HTTP 404: is it a vLLM worker"):
            await LiveWorker.examine(f"{url}/elsewhere")
    with pytest.raises(InputError, match="cannot reach"):
        await LiveWorker.examine(url)


def test_a_profile_sets_the_engines_times_and_flags_override_it(tmp_path):
    (path := tmp_path / "p.json").write_text(json.dumps(PROFILE), "utf-8-sig")
    config = engine_from(parse(add_engine_options, "--profile", path, "--max-num-batched-tokens", 500))
    assert (config.model.hub_id, config.tensor_parallel_size, config.num_blocks) == ("org/model", 2, 500)
    (outcome,) = on_model(config, [call(0, 1000, 5)])
    assert (outcome.ttft, outcome.tpot) == pytest.approx((1.024, 0.013))


@pytest.mark.parametrize("spell", [float, str])
def test_a_profiles_numbers_may_be_spelled_otherwise(tmp_path, spell):
    numbers = {key: spell(value) for key, value in PROFILE.items() if isinstance(value, int)}
    (path := tmp_path / "p.json").write_text(json.dumps(PROFILE | numbers))
    config = engine_from(parse(add_engine_options, "--profile", path))
    assert (config.block_size, config.num_blocks, config.model.kv_bytes_per_token) == (16, 500, 1000)


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("simulate --prefill 1 --decode 1", 2),
        ("simulate --any 2", 2),
        ("simulate --any 1 --decode 1 --search", 2),
        ("plan", 2),
        ("simulate --workers 2", 0),
    ],
)
async def test_a_split_needs_the_size_of_the_kv(tmp_path, words, status):
    (path := tmp_path / "p.json").write_text(json.dumps(PROFILE | {"kv_bytes_per_token": None}))
    flags = "--profile", path, "--workload", "random", "--duration", 1
    async with kvrouter(*words.split(), *flags) as process:
        _, errors = await process.communicate()
    assert process.returncode == status
    assert (b"splits cannot be judged" in errors) == bool(status)


async def test_an_emulated_worker_with_no_kv_size_serves_all_but_splits(tmp_path):
    (path := tmp_path / "p.json").write_text(json.dumps(PROFILE | {"kv_bytes_per_token": None}))
    config = engine_from(parse(add_engine_options, "--profile", path))
    body = {"model": "emulated", "prompt": [1000], "max_tokens": 1}
    async with emulated_fleet(1, config, events=None) as fleet, httpx.AsyncClient(trust_env=False) as http:
        url = f"{fleet.urls[0]}/v1/completions"
        whole = await http.post(url, json=body)
        split = await http.post(url, json=body | {"kv_transfer_params": {"do_remote_decode": True}})
    assert (whole.status_code, split.status_code) == (200, 400)
    assert "splits cannot be judged" in split.text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"version": 2}, "has version 2"),
        ({"block_size": 0}, "block_size"),
        ({"step_seconds": PROFILE["step_seconds"] | {"per_pair": -1}}, "per_pair is -1"),
        ({"step_seconds": dict.fromkeys(PROFILE["step_seconds"], 0)}, "takes no time"),
    ],
)
def test_a_bad_profile(tmp_path, fields, cause):
    (path := tmp_path / "p.json").write_text(json.dumps(PROFILE | fields))
    with pytest.raises(InputError, match=cause):
        engine_from(parse(add_engine_options, "--profile", path))
