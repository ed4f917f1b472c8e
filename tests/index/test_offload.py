"""Offload tiers, in the shapes of events that vLLM's scheduler alone cannot be made to send."""

import pytest

from kvrouter.fleet.entry import Entry, Role
from kvrouter.fleet.shortlist import shortlist
from kvrouter.fleet.worker import Worker
from kvrouter.index import offload
from kvrouter.index.cache import Hit
from kvrouter.index.offload_problems import offload_problem
from kvrouter.vllm.kv_events import Medium
from kvrouter.vllm.metrics import Report, read_metrics
from tests.index.test_cache import feed, new_cache
from tests.support.scripted import labels, removed, stored
from tests.support.stage import ids, prompt_of, until

X = ids(257)


def placeholders(tokens, medium="CPU", chunk=1, **fields):
    ends = labels(tokens)[chunk - 1 :: chunk]
    return stored(tokens, medium=medium, block_hashes=ends, token_ids=[], block_size=0, **fields)


def offloaded(cache, tokens, **fields):
    return feed(cache, stored(tokens), placeholders(tokens, **fields), removed(tokens))


def lmcache_chunk(tokens, number, parent):
    part = tokens[64 * number : 64 * (number + 1)]
    own = {"block_hashes": [-1 - number], "parent_block_hash": parent, "block_size": 64, "medium": "cpu"}
    return stored(part) | own


def match(cache, tokens=X, **fields):
    return cache.match(prompt_of(tokens, **fields))


def test_a_cascade_that_ends_after_the_gpu_and_the_cpu_have_evicted():
    cache = offloaded(new_cache(), X)
    feed(cache, removed(X, medium="CPU"), placeholders(X, "STORAGE"))
    assert match(cache) == Hit(storage=256)
    assert match(feed(cache, placeholders(X[:64]))) == Hit(cpu=64, storage=192)


def test_a_promotion_that_is_reported_before_the_gpus_blocks():
    cache = feed(new_cache(), placeholders(X), removed(X, 10, medium="CPU"), stored(X), removed(X))
    assert match(cache) == Hit(cpu=160)


def test_a_hit_ends_at_a_hole():
    cache = offloaded(new_cache(), X)
    assert match(cache).cpu == 256
    assert match(feed(cache, removed(X[:48], 2, medium="CPU"))).cpu == 32
    assert match(feed(cache, stored(X[:48]))) == Hit(gpu=48, cpu=208)


def test_a_block_is_held_until_its_last_owner_removes_it():
    cache = offloaded(new_cache(), X)
    feed(cache, placeholders(X, ownership="kvcr"), placeholders(X, ownership="kvcr"))
    assert match(feed(cache, removed(X, medium="CPU"))).cpu == 256
    assert match(feed(cache, removed(X, medium="CPU", ownership="kvcr"))).cpu == 0


@pytest.mark.parametrize(
    ("on_gpu", "matching"),
    [
        ({"extra_keys": [["s"]]}, [{"salt": "s"}]),
        ({"lora_name": "a"}, [{"adapter": "a"}]),
        ({"extra_keys": [[["an image", 0]]]}, []),
    ],
)
def test_a_described_chunk_is_hit_only_by_its_own_salt_adapter_and_media(on_gpu, matching):
    cache = feed(new_cache(), stored(X, **on_gpu), stored(X, medium="CPU"), removed(X))
    assert [
        fields for fields in ({}, {"salt": "s"}, {"adapter": "a"}) if match(cache, **fields).cpu
    ] == matching


@pytest.mark.parametrize(("salt", "other"), [("", "s"), ("s", "")])
def test_lmcaches_chunks_have_hashes_of_their_own_and_no_salt(salt, other):
    cache = offloaded(new_cache(), ids(16, 9))
    cache.credit(prompt_of(X, salt=salt), 0.0)
    chunks = [lmcache_chunk(X, 0, None), lmcache_chunk(X, 1, -1), lmcache_chunk(X, 2, 0)]
    feed(cache, stored(X, extra_keys=[[salt]]), *chunks, removed(X))
    assert (match(cache, salt=salt), match(cache, salt=other)) == (Hit(cpu=192), Hit())


def test_lmcaches_chunks_are_not_believed_for_ever():
    cache = new_cache(blocks=8)
    prompts = [ids(65, seed) for seed in range(6)]
    for number, tokens in enumerate(prompts):
        chunk = lmcache_chunk(tokens, 0, None) | {"block_hashes": [number]}
        feed(cache, stored(tokens), chunk, removed(tokens))
    assert [match(cache, tokens).cpu for tokens in prompts] == [0, 0, 64, 64, 64, 64]


def test_a_tiers_size_is_what_it_holds_while_it_evicts():
    cache = new_cache(blocks=20)
    prompts = (ids(160, seed) for seed in range(10, 1000))
    held = []

    def run(count, room):
        for _ in range(count):
            while len(held) >= room:
                feed(cache, removed(held.pop(0), medium="CPU"))
            held.append(next(prompts))
            offloaded(cache, held[-1])
        return cache.retained_tokens // 160

    assert run(5, room=5) == 10
    feed(cache, removed(X, medium="CPU"))  # stored before the router listened
    assert cache.offload.size_blocks(Medium.CPU) is None
    assert [run(1, room=5), run(3, room=8), run(20, room=3)] == [5, 8, 3]
    cache.restart()
    assert cache.retained_tokens == cache.capacity_tokens


def test_a_tier_beyond_the_bound_is_cut_visibly(monkeypatch):
    monkeypatch.setattr(offload, "MAX_CHUNKS", 20)
    cache = offloaded(new_cache(), X)
    assert offload_problem(cache, Report()) is None
    offloaded(cache, ids(256, 1))
    assert cache.sizes()["cpu"] == 20
    assert "CPU tier" in offload_problem(cache, Report()).text


@pytest.mark.parametrize(("medium", "chunk"), [("CPU", 1), ("STORAGE", 4)])
def test_the_shortlist_has_the_best_holders_of_the_gpu_and_of_a_tier(medium, chunk):
    workers = [Worker(Entry(f"w{number}", Role.ANY), lambda: 0.0) for number in range(200)]
    for worker in workers:
        worker.cache.describe("m", 16, 16_000, 1.0)
        offloaded(worker.cache, X[:64], medium=medium, chunk=chunk)
    feed(workers[50].cache, stored(X[:96]))
    holder = offloaded(workers[150].cache, X, medium=medium, chunk=chunk)
    holder.withdraw(holder.credit(prompt_of(X), 0.0))  # a dispatch shows the chunks' length
    for _ in range(20):
        assert {workers[50], workers[150]} <= set(shortlist(prompt_of(X), workers, 12))


@pytest.mark.parametrize(
    ("series", "remedy"),
    [
        ('vllm:simple_kv_offload_used_blocks{engine="0"} 0', "SimpleCPUOffloadConnector"),
        ('vllm:cache_config_info{kv_offloading_backend="lmcache",kv_offloading_size="8.0"} 1', "LMCache"),
        ('lmcache:num_stored_tokens_total{worker_id="0"} 5', "LMCache"),
    ],
)
def test_a_tier_without_events_has_a_remedy(series, remedy):
    report = read_metrics(series.encode())
    cache = new_cache(blocks=125)
    assert offload_problem(cache, report) is None
    feed(cache, stored(ids(2000)))
    assert remedy in offload_problem(cache, report).remedy
    assert (
        offload_problem(cache, read_metrics(b'vllm:cache_config_info{kv_offloading_size="None"} 1')) is None
    )
    assert offload_problem(offloaded(cache, X), report) is None


async def test_status_shows_a_tiers_size_and_a_secondary_tier_without_events(stage):
    worker = await stage.worker(events={}, blocks=125)
    worker.series = {"kv_offload_store_bytes_total": 1, "kv_offload_tiering_write_bytes_total": 1}
    router = await stage.router(worker)
    tokens = ids(2000)
    await worker.publisher.publish(stored(tokens), placeholders(tokens), removed(tokens, 100, medium="CPU"))
    await until(lambda: router.workers[0].cache.offloads)
    (shown,) = (await router.status())["workers"]
    assert shown["offload_capacity_blocks"] == {"cpu": 125, "storage": None}
    assert "secondary_tiers" in shown["offload_problem"]
