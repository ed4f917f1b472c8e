"""Policies, connectors and scripts that were written for the release."""

import math
import runpy
import shutil
import subprocess
import sys

import pytest

from benchmarks.cpu.checkout import register
from kvrouter import SLO
from kvrouter.testing import Fleet, Submitted, check_policy
from tests.release.release import FROZEN
from tests.support.processes import RouterProcess
from tests.support.scripted import stored
from tests.support.stage import CHAT, COMPLETIONS, chat, ids

POLICIES = FROZEN / "policies"


def policy(file, name):
    return runpy.run_path(POLICIES / file)[name]


WholeContract = policy("whole_contract.py", "WholeContract")


@pytest.mark.parametrize(("file", "name"), [("soonest.py", "SoonestFirstToken"), ("gentle.py", "Gentle")])
def test_a_policy_of_the_docs_finds_the_cache_and_avoids_the_backlog(file, name):
    check_policy(policy(file, name))
    fleet = Fleet(policy(file, name)(), workers=3)
    fleet.cache(fleet.workers[1], range(4000))
    assert fleet.submit(range(4100)).worker is fleet.workers[1]
    assert fleet.submit(range(10_000, 19_000)).worker is fleet.workers[0]
    assert fleet.submit(range(20_000, 29_000)).worker is fleet.workers[2]


def test_the_tests_of_a_generated_package_pass(tmp_path):
    shutil.copytree(POLICIES / "least-wait", tmp_path / "least-wait")
    done = subprocess.run([sys.executable, "-m", "pytest", "least-wait"], cwd=tmp_path, capture_output=True)
    assert b"2 passed" in done.stdout, done.stdout


async def test_a_generated_package_is_served_by_its_name(stage, tmp_path):
    register(POLICIES / "least-wait/pyproject.toml", tmp_path)
    shutil.copy(POLICIES / "least-wait/least_wait.py", tmp_path)
    cold, warm = await stage.workers(2, events={})
    flags = "--policy", "least-wait", "--policy-options", "prefill_weight=2"
    router = await RouterProcess(stage.stack, tmp_path, [cold, warm], *flags, python_path=[tmp_path]).start()
    await warm.publisher.subscribed()
    await warm.publisher.publish(stored(ids(2000)))
    await router.reaches(125, "kvrouter_index_blocks", tier="gpu")
    assert (await router.complete(ids(2001))).status_code == 200
    assert (len(cold.requests), len(warm.requests)) == (0, 1)


def test_a_policy_warms_holds_claims_and_refuses():
    check_policy(WholeContract)
    fleet = Fleet(own := WholeContract(), workers=1)
    (worker,) = fleet.workers
    long = fleet.submit(range(2000))
    assert isinstance(long, Submitted)
    assert (long.warmed_tokens, long.worker) == ([1024], None)
    fleet.wait(1)
    assert (long.worker, long.prefiller, fleet.now) == (worker, None, 1)

    held = fleet.submit(range(5000, 5100))
    assert [claim.request for claim in own.claims(worker)] == [held.request]
    assert fleet.submit(range(10), SLO(priority=-1)).refused
    assert (held.worker, held.refused) == (None, False)
    fleet.generate(long)
    fleet.wait(0.1)
    assert held.worker is worker
    fleet.finish(long)
    assert worker.in_flight == 1


def test_what_a_policy_reads_means_what_it_did():
    fleet = Fleet(own := WholeContract(), workers=2)
    fleet.set_healthy(fleet.workers[1], False)
    first = fleet.submit(range(640))
    fleet.wait(2)
    fleet.generate(first, 5)
    second = fleet.submit(range(1000), SLO(ttft=1, tpot=0.05, itl=0.1, priority=2, max_wait=9), session=4)
    request, worker = own.seen[second.request]
    assert request.pop("warmable_tokens") in range(992, 1001)
    assert request == {
        "model": "model",
        "arrival": 2,
        "slo": {"ttft": 1, "tpot": 0.05, "itl": 0.1, "priority": 2, "max_wait": 9},
        "prompt_tokens": 1000,
        "max_tokens": None,
        "streamed": True,
        "session": 4,
        "workers": 1,
        "prefillers": 0,
        "decoders": 0,
    }
    assert worker["flights"] == [
        {"prompt_tokens": 640, "leg": "whole", "new_tokens": 640, "first_token_at": 2, "generated_tokens": 5}
    ]
    assert (worker["name"], worker["claims"]) == (fleet.workers[0].name, [])
    assert (worker["in_flight"], worker["decoding"], worker["pinned_tokens"]) == (1, 1, 0)
    assert (worker["cached_tokens"], worker["prefix_within"]) == (640, 656)
    assert (worker["backlog_seconds"], worker["slot_wait_seconds"]) == (0, 0)
    assert 640 <= worker["kv_tokens"] - worker["free_kv_tokens"] < 2000
    assert 0 < worker["short_output_tokens"] <= worker["mean_output_tokens"]
    assert 0 < worker["prefill_seconds"] < 1 and 0 <= worker["prediction_error"] <= 1
    assert 0 < worker["mixed_step_seconds"] <= worker["step_seconds_with_it"] < 1
    assert 0 < worker["step_seconds"] < worker["step_seconds_with_it"]
    assert worker["chunk_seconds"] == math.inf


def test_a_policy_splits():
    fleet = Fleet(own := WholeContract(), prefill=1, decode=1, any=0)
    prefiller, decoder = fleet.workers
    submitted = fleet.submit(range(4000))
    assert (submitted.prefiller, submitted.worker) == (prefiller, decoder)
    assert [flight.leg for worker in fleet.workers for flight in worker.flights] == ["prefill", "decode"]
    assert prefiller.pinned_tokens == 4000
    (transfer_seconds,) = own.seen[submitted.request][1]["transfer_seconds"]
    assert 0 < transfer_seconds < 1


async def test_a_policy_file_is_served_with_options_of_every_type(stage, tmp_path):
    worker = await stage.worker()
    options = "warm_tokens=64", "retry_after=40", "split=false", "label=7", "order=newest"
    flags = "--policy", f"{POLICIES}/whole_contract.py:WholeContract", "--policy-options", *options
    (config := tmp_path / "config.yaml").write_text("slo_classes: {batch: {priority: -1}}")
    router = await RouterProcess(stage.stack, tmp_path, [worker], *flags, "--config", config).start()
    assert (await router.complete(ids(200))).status_code == 200
    assert [seen.json["prompt"] for seen in worker.requests] == [ids(64), ids(200)]
    refused = await router.post(
        COMPLETIONS, json={"model": "m", "prompt": [1]}, headers={"x-slo-class": "batch"}
    )
    assert refused.status_code == 429
    assert 40 <= int(refused.headers["retry-after"]) <= 80  # jitter may add to it
    assert "Traceback" not in router.log


async def test_a_connector_is_served_by_its_name(stage, tmp_path):
    async def prefills(exchange):
        exchange.reply({"kv_transfer_params": {"shelf": 3}})

    async def directs(exchange):
        exchange.reply({"depot": exchange.target})

    register(FROZEN / "connector/pyproject.toml", tmp_path)
    shutil.copy(FROZEN / "connector/parcel.py", tmp_path)
    prefiller = await stage.worker(prefills)
    decoder = await stage.worker()
    depot = await stage.worker(directs)
    legs = "--prefill", prefiller.url, depot.port, "--decode", decoder.url, "--vllm-pd-disaggregation"
    router = RouterProcess(
        stage.stack, tmp_path, [], *legs, "--kv-connector", "parcel", python_path=[tmp_path]
    )
    await router.start()
    for _ in range(2):
        assert (await router.post(CHAT, json=chat())).status_code == 200

    first, second = [seen.headers["x-request-id"] for seen in decoder.requests]
    assert prefiller.requests[0].json["kv_transfer_params"] == {"parcel": first, "ranks": [0, 0]}
    assert [seen.json["kv_transfer_params"] for seen in decoder.requests] == [
        {"from": prefiller.url, "shelf": 3},
        {"parcel": second, "shelf": 3, "depot": "/depot"},
    ]


def test_the_workload_script_of_the_docs_runs():
    workload = runpy.run_path(FROZEN / "workload.py")["workload"]
    assert workload.requests == pytest.approx(20 * 300, rel=0.2)
