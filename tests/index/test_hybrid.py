"""Models with sliding-window or recurrent layers, whose hits end only at checkpoints."""

import logging

import msgspec
import pytest

from kvrouter import SLO, Warm
from kvrouter.index import checkpoints
from kvrouter.index.audit import Audit, Finding
from kvrouter.index.store import Entry
from kvrouter.scheduling.placement import open_plan
from kvrouter.scheduling.request import QueuedRequest
from kvrouter.vllm.cache_kinds import CacheKind
from kvrouter.vllm.metrics import read_metrics
from tests.index.test_cache import feed, hit, new_cache
from tests.routing.core import Core
from tests.support.scripted import labels, removed, stored
from tests.support.stage import ids, prompt_of, until
from tests.support.stored import key

X = ids(161)
MAMBA = {"group_idx": 1, "kv_cache_spec_kind": "mamba"}
WINDOW = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 48}


def full(tokens, start=0):
    return stored(tokens, start, group_idx=0, kv_cache_spec_kind="full_attention")


def kept(tokens, blocks, group=MAMBA):
    """As vLLM sends it: with all the tokens, but only some blocks' hashes."""
    return stored(tokens, block_hashes=[labels(tokens)[block] for block in blocks], **group)


def evicted(tokens, block):
    return removed(tokens, block_hashes=[labels(tokens)[block]], group_idx=1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_hit_ends_at_the_last_state(order):
    cache = feed(new_cache(), *[full(X), kept(X, [3, 9])][::order])
    assert cache.kind == "recurrent"
    assert [hit(cache, X[:length]) for length in (64, 65, 160, 161)] == [0, 64, 64, 160]
    assert hit(feed(cache, evicted(X, 9)), X) == 64


def test_a_hit_needs_a_whole_window():
    cache = feed(new_cache(), kept(X, [0, 1, 7, 8, 9], WINDOW), full(X))
    assert cache.kind == "sliding window"
    assert [hit(cache, X[:length]) for length in (160, 161)] == [32, 160]
    assert hit(feed(cache, evicted(X, 7)), X) == 32


def test_all_groups_must_agree():
    cache = feed(new_cache(), full(X), kept(X, [1, 5, 9]), kept(X, [1, 3, 7], MAMBA | {"group_idx": 2}))
    assert hit(cache, X) == 32


def test_a_dispatch_counts_only_where_it_will_leave_a_state():
    cache = feed(new_cache(), full(ids(16, 9)), kept(ids(16, 9), [0]))
    credited = cache.credit(prompt_of(X[:160]), now=0)
    assert [hit(cache, X[:length]) for length in (144, 161)] == [0, 144]
    cache.withdraw(credited)
    assert hit(cache, X) == 0


def test_without_events_a_state_is_expected_where_prompts_part():
    cache = new_cache()
    cache.describe_layout(CacheKind.RECURRENT, 0)
    hits = []
    for seed in (1, 2, 3):
        tokens = X[:96] + ids(40, seed)
        hits.append(hit(cache, tokens))
        cache.credit(prompt_of(tokens), now=0)
    assert hits == [0, 0, 96]


def test_another_replicas_dispatch_leaves_a_state():
    cache = new_cache()
    cache.describe_layout(CacheKind.RECURRENT, 0)
    cache.credit_from_replica(prompt_of(X).keys("m", 16))
    assert [hit(cache, X[:length]) for length in (160, 161)] == [0, 160]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("group", [MAMBA, WINDOW])
def test_a_prefix_from_before_the_router_listened_has_its_checkpoint(group, order):
    cache = new_cache()
    cache.credit(prompt_of(X), now=0)
    feed(cache, *[full(X, 6), kept(X, [9], group)][::order])
    assert hit(cache, X[:120]) == 96
    assert hit(feed(cache, evicted(X, 5)), X[:120]) == 0


def test_idle_prompts_may_fill_the_whole_pool():
    cache = new_cache(blocks=6)
    cache.describe_layout(CacheKind.FULL, 20)
    assert hit(feed(cache, kept(X, [7, 8, 9], WINDOW), full(X)), X) == 160


def test_groups_and_their_blocks_are_bounded(monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_UNPLACED_BLOCKS", 8)
    cache = feed(new_cache(), kept(X, range(10)), full(X))
    assert len(cache.checkpoints.groups[1].blocks.labels) <= 8
    feed(cache, *[kept(X, [], MAMBA | {"group_idx": number}) for number in range(1, 200)])
    assert len(cache.checkpoints.groups) == checkpoints.MAX_GROUPS


@pytest.mark.parametrize(
    ("events_tell_of_states", "findings"), [(True, set()), (False, {Finding.STALE_BLOCKS})]
)
def test_the_audit_does_not_doubt_blocks_that_have_no_state(events_tell_of_states, findings):
    """Each prompt shares 160 tokens with an earlier one, whose only state is further on."""
    cache = new_cache()
    audit = Audit(cache)
    found = {audit.take_counters(0, 0, 0)}
    for number in range(1, 49):
        earlier = ids(193, number)
        feed(cache, full(earlier))
        if events_tell_of_states:
            feed(cache, kept(earlier, [11]))
        audit.count(170, hit(cache, earlier[:170]))
        audit.count_answer(None, 0)
        found.add(audit.take_counters(170 * number, 0, 0))
    assert found - {None} == findings


@pytest.mark.parametrize(("kind", "sent"), [("full", 64), ("sliding window", 65), ("recurrent", 65)])
def test_a_slice_carries_one_token_beyond_its_checkpoint(kind, sent):
    worker = Core("colocated").workers[0]
    worker.cache.describe_layout(CacheKind(kind), 0)
    request = QueuedRequest("m", prompt_of(X), 0.0, SLO(), plain=True, workers=[worker])
    plan = open_plan(request, Warm(request, worker, 64))
    assert plan.prefill.flight.prompt_tokens == sent
    assert worker.cached_tokens(request) == 64


def test_slices_advance_where_a_draft_model_moves_the_state_back():
    worker = Core("colocated").workers[0]
    request = QueuedRequest("m", prompt_of(X), 0.0, SLO(), plain=True, workers=[worker])
    feed(worker.cache, full(X[:64]), kept(X[:64], [2]))
    assert worker.cached_tokens(request) == 48
    assert worker.prefix_within(request, 0.0) == 80


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ('mamba_cache_mode="none",sliding_window="None"', "full"),
        ('mamba_cache_mode="none",sliding_window="4096"', "sliding window"),
        ('mamba_cache_mode="align",sliding_window="None"', "recurrent"),
    ],
)
def test_metrics_give_the_kind_and_both_sizes(config, kind):
    sizes = 'block_size="16",kv_cache_size_tokens="900",num_gpu_blocks="100"'
    report = read_metrics(f"vllm:cache_config_info{{{sizes},{config}}} 1\n".encode())
    assert (report.cache_kind, report.capacity_tokens, report.pool_blocks) == (kind, 900, 100)


async def test_status_and_the_log_tell_of_an_assumed_capacity(stage, caplog):
    known = await stage.worker()
    unknown = await stage.worker()
    unknown.blocks = None
    with caplog.at_level(logging.WARNING):
        router = await stage.router(known, unknown)
    shown = (await router.status())["workers"]
    assert [(each["cache_kind"], each["capacity_is_assumed"]) for each in shown] == [
        ("full", False),
        ("full", True),
    ]
    warnings = [line for line in caplog.messages if "are assumed" in line]
    assert [line.split()[0] for line in warnings] == [unknown.url]


async def stored_hybrid(stage, redis):
    worker = await stage.worker(events={})
    router = await stage.router(worker, redis_url=redis.url)
    await worker.publisher.publish(full(X), kept(X, [3, 6, 9]))
    await until(lambda: router.credit(X[:150]) == [112])
    await router.stop()
    return worker


async def test_checkpoints_outlast_the_router(redis, stage):
    worker = await stored_hybrid(stage, redis)
    router = await stage.router(worker, redis_url=redis.url)
    assert router.workers[0].cache.kind == "recurrent"
    assert router.credit(X[:150]) == [112]
    await until(lambda: redis.client.exists(key(worker, "writer")))
    await worker.publisher.publish(evicted(X, 6))
    await until(lambda: router.credit(X[:150]) == [64])
    await router.stop()
    router = await stage.router(worker, redis_url=redis.url)
    assert (router.credit(X[:150]), router.credit(X)) == ([64], [160])


async def test_checkpoints_are_stored_where_release_45df7e2_does_not_look(redis, stage):
    worker = await stored_hybrid(stage, redis)
    log = [
        msgspec.msgpack.decode(data, type=Entry) for data in redis.client.lrange(key(worker, "log"), 0, -1)
    ]
    assert {name for entry in log for name in entry.changes} == {"gpu"}
    assert {name for entry in log for name in entry.checkpoints} == {"1"}


def test_blocks_that_were_stored_without_their_checkpoints_are_learned_anew():
    cache = feed(new_cache(), full(X))
    cache.state.follows_groups = False  # as in the state that release 45df7e2 stores
    feed(cache, kept(X, []))
    assert cache.sizes()["gpu"] == 0
    cache.credit(prompt_of(X), now=0)
    assert hit(feed(cache, full(X, 6), kept(X, [9])), X[:120]) == 96
