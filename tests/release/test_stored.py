"""What the release wrote: Redis layout 1, recorded trace 1 and calibrated profile 1."""

import json
import re
import shutil

import pytest

from tests.release.release import FROZEN, PROMPTS, admin_workers, cached_tokens
from tests.support.command import kvrouter
from tests.support.processes import RouterProcess
from tests.support.scripted import removed, stored
from tests.support.stage import ids


def restore(client, workers):
    """Loads the dump, with these workers' URLs in place of those that it was made with."""
    text = (FROZEN / "redis.json").read_text()
    urls = {url: workers[name].url for name, url in json.loads(text)["workers"].items()}
    text = re.sub(r"http://127\.0\.0\.1:\d+", lambda match: urls[match[0]], text)
    for key, value in json.loads(text)["keys"].items():
        if isinstance(value, dict):
            client.hset(key, mapping=value)
        else:
            client.rpush(key, *map(bytes.fromhex, value))


@pytest.fixture
async def restored(stage, redis, serve):
    workers = {name: await stage.worker() for name in ("silent", "changed", "gone", "added")}
    workers["followed"] = followed = await stage.worker(events={})
    followed.models.append({"id": "tuned", "parent": "m", "root": "/adapters/tuned"})
    followed.publisher.seq = 2
    restore(redis.client, workers)
    router = await serve([workers[name] for name in ("followed", "silent", "changed", "gone")])
    return router, workers


async def test_the_index_loads_whole_and_is_followed_on(restored):
    router, workers = restored
    followed = workers["followed"]
    blocks = {
        tier: await router.metric("kvrouter_index_blocks", tier=tier)
        for tier in ("gpu", "cpu", "storage", "modelled")
    }
    assert blocks == {"gpu": 39, "cpu": 10, "storage": 10, "modelled": 10}
    assert await cached_tokens(router, workers["silent"], PROMPTS["modelled"]) == 160
    assert await cached_tokens(router, followed, PROMPTS["gpu"]) == 144
    assert await cached_tokens(router, followed, PROMPTS["anchored"]) == 160
    assert await cached_tokens(router, followed, PROMPTS["salted"], cache_salt="pepper") == 160
    assert await cached_tokens(router, followed, PROMPTS["adapter"], model="tuned") == 160
    assert await cached_tokens(router, followed, PROMPTS["salted"]) == 0
    assert await cached_tokens(router, followed, PROMPTS["adapter"]) == 0

    # A block with a second copy outlasts one removal, and an anchored prefix goes with its last block.
    await followed.publisher.subscribed()
    await followed.publisher.publish(removed(PROMPTS["gpu"], 7), removed(PROMPTS["anchored"], 7))
    await router.reaches(29, "kvrouter_index_blocks", tier="gpu")
    assert await cached_tokens(router, followed, PROMPTS["gpu"]) == 144
    assert await cached_tokens(router, followed, PROMPTS["anchored"]) == 0

    # These events name their parents only by the engine's hashes, which the offload tiers must know.
    await followed.publisher.publish(stored(PROMPTS["cpu"], 9), stored(PROMPTS["storage"], 9))
    await router.reaches(31, "kvrouter_index_blocks", tier="gpu")


async def test_the_admin_changes_hold(restored):
    router, workers = restored
    listed = await admin_workers(router)
    assert set(listed) == {workers[name].url for name in ("followed", "silent", "changed", "added")}
    added = listed[workers["added"].url]
    assert (added["role"], added["node"], added["draining"]) == ("decode", "n7", False)
    changed = listed[workers["changed"].url]
    assert (changed["role"], changed["zone"], changed["draining"]) == ("colocated", "b", True)


async def result_of(*words):
    async with kvrouter(*words, "--json") as process:
        output, errors = await process.communicate()
    assert process.returncode == 0, errors
    return json.loads(output)


async def test_a_recorded_trace_is_read_whole():
    found = await result_of("analyze", FROZEN / "trace.jsonl")
    assert (found["requests"], found["mean_input_tokens"], found["mean_output_tokens"]) == (4, 1000, 20)
    assert found["ideal_hit_rate"] == 1024 / 4000


async def test_a_recording_goes_on_in_a_recorded_trace(stage, tmp_path):
    trace = shutil.copy(FROZEN / "trace.jsonl", tmp_path / "trace.jsonl")
    router = await RouterProcess(stage.stack, tmp_path, [await stage.worker()], "--record", trace).start()
    await router.complete(ids(2000))
    router.process.terminate()
    await router.process.wait()
    assert trace.read_bytes().startswith((FROZEN / "trace.jsonl").read_bytes())
    found = await result_of("analyze", trace)
    assert (found["requests"], found["mean_input_tokens"]) == (5, 1200)


async def test_a_profile_gives_its_times_and_sizes(tmp_path):
    """The times are worked out from its `step_seconds`. A repeat hits 62 of its blocks of 16 tokens."""
    request = {"input_length": 1000, "output_length": 11, "hash_ids": [1, 2]}
    trace = tmp_path / "trace.jsonl"
    trace.write_text("".join(json.dumps({"timestamp": at, **request}) + "\n" for at in (0, 1000)))
    found = await result_of(
        "simulate", "--profile", FROZEN / "profile.json", "--trace", trace, "--workers", 1
    )
    summary = found["runs"][0]["summary"]
    assert summary["ttft"]["p99"] == pytest.approx(0.02291 + 0.00225, rel=0.01)  # the step and the HTTP call
    assert summary["tpot"]["mean"] == pytest.approx(0.00729, rel=0.01)
    assert summary["hit_rate"] == 992 / 2000
