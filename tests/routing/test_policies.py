"""The built-in policies."""

from collections import Counter

import pytest

from kvrouter import SLO
from kvrouter.vllm.metrics import Report
from kvrouter_policies.affinity import CacheAware
from tests.routing.core import Core
from tests.support.stage import ids

PROMPT = ids(4001)


def pair():
    return Core("colocated", "colocated")


def test_round_robin_cycles_each_leg_by_itself():
    core = Core("prefill", "prefill", "decode", "decode", "decode", policy="round_robin", always_split=True)
    assert [core.place(PROMPT) for _ in range(6)] == [[0, 2], [1, 3], [0, 4], [1, 2], [0, 3], [1, 4]]


def test_random_uses_every_worker():
    core = Core(*["colocated"] * 3, policy="random")
    assert {core.place([1])[0] for _ in range(200)} == {0, 1, 2}


def test_power_of_two_never_takes_the_busiest():
    core = Core(*["colocated"] * 3, policy="power_of_two")
    for _ in range(100):
        core.submit([1], only=0)
    assert Counter(core.place([1])[0] for _ in range(60)).keys() == {1, 2}


def test_a_cache_hit_outweighs_a_few_streams_but_not_a_long_queue():
    core = pair()
    core.cache(PROMPT, only=1)
    for seed in range(1, 4):
        core.decoding(ids(500, seed), only=1)
    assert core.place(PROMPT) == [1]
    core.submit(ids(60_000, 9), only=1)
    assert core.place(PROMPT) == [0]


def test_decode_load_is_counted_in_tokens_not_requests():
    core = pair()
    core.decoding(ids(100_000, 1), only=0)
    for seed in (2, 3):
        core.decoding(ids(100, seed), only=1)
    assert core.place(ids(100)) == [1]


def test_a_worker_without_kv_memory_is_avoided():
    core = pair()
    core.cache(PROMPT, only=0)
    core.workers[0].ledger.reconcile(Report(running=2, waiting=0), kv_tokens=1 << 19, own_requests=0)
    assert core.place(PROMPT) == [1]


def test_a_worker_without_a_running_slot_is_avoided():
    core = pair()
    core.cache(PROMPT, only=0)
    for seed in (1, 2, 3):
        core.decoding(ids(10, seed), only=0)
    assert core.workers[0].slot_wait_seconds() == 0
    for _ in range(2):
        core.workers[0].ledger.reconcile(Report(running=2, waiting=1), kv_tokens=None, own_requests=3)
    assert core.place(PROMPT) == [1]


@pytest.mark.parametrize(("slo", "chosen"), [(SLO(), 0), (SLO(ttft=0.15), 1)])
def test_what_meets_the_ttft_target_is_preferred(slo, chosen):
    core = pair()
    core.cache(PROMPT, only=0)
    core.submit(ids(8000, 1), only=0)
    core.decoding(ids(20, 2), only=1)
    assert core.place(PROMPT, slo=slo) == [chosen]


@pytest.mark.parametrize(("slo", "chosen"), [(SLO(), 0), (SLO(tpot=0.007), 1)])
def test_what_meets_the_tpot_target_is_preferred(slo, chosen):
    core = pair()
    core.cache(PROMPT, only=0)
    core.decoding(ids(15_000, 1), only=0)
    assert core.place(PROMPT, slo=slo) == [chosen]


def test_a_short_hit_loses_to_a_lighter_load():
    core = pair()
    core.cache(PROMPT[:100], only=0)
    core.workers[0].ledger.reconcile(Report(running=20, waiting=0), kv_tokens=None, own_requests=0)
    core.workers[0].ledger.foreign_waiting = 0
    assert core.place(PROMPT) == [1]


def test_an_idle_fleet_shares_out_new_prefixes():
    core, chosen = Core(*["colocated"] * 4), []
    for seed in range(8):
        queued = core.submit(ids(1000, seed))
        chosen.append(queued.plan.answer.worker.name)
        core.scheduler.release(queued, completed=True)
    assert set(Counter(chosen).values()) == {2}


def test_a_request_is_split_only_where_that_pays():
    core = Core("prefill", "decode")
    core.cache(PROMPT, only=1)
    for seed in range(1, 11):
        core.decoding(ids(100, seed), only=1)
    assert (core.place(PROMPT), core.place(ids(20, 77)), core.place(ids(4001, 88))) == ([1], [1], [0, 1])


def test_a_pair_takes_the_warm_prefiller_and_the_lighter_decoder():
    core = Core("prefill", "prefill", "decode", "decode", always_split=True)
    core.cache(PROMPT, only=1)
    core.decoding(ids(50_000, 1), only=2)
    assert core.place(PROMPT) == [1, 3]


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({}, 0),
        ({"cache_threshold": 0.6}, 1),
        ({"balance_abs_threshold": 2}, 1),
        ({"balance_abs_threshold": 2, "balance_rel_threshold": 4}, 0),
    ],
)
def test_cache_aware_follows_the_prefix_within_its_thresholds(options, chosen):
    core = Core("colocated", "colocated", policy=CacheAware(**options))
    core.cache(PROMPT[:2001], only=0)
    for seed, worker in enumerate((0, 0, 0, 0, 1), 1):
        core.decoding(ids(10, seed), only=worker)
    assert core.place(PROMPT) == [chosen]


def test_consistent_hash_moves_only_the_sessions_of_a_worker_that_left():
    core = Core(*["colocated"] * 4, policy="consistent_hash")
    before = [core.place([1], session=session)[0] for session in range(200)]
    core.registry.set_healthy(core.workers[3], False)
    after = [core.place([1], session=session)[0] for session in range(200)]
    assert min(Counter(before).values()) > 30
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {3}


def test_a_request_is_still_placed_when_every_pair_that_is_left_has_failed():
    core = Core("prefill", "decode", "decode", "decode", always_split=True)
    prefiller, *barred, resting = core.workers
    for decoder in barred:
        core.registry.bar(prefiller, decoder, 0)
    core.registry.cool_down(resting, 0)
    assert core.place(PROMPT) in ([1], [2])
