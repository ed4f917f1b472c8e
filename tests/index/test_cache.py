"""One worker's mirror, fed events as vLLM encodes them."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrouter.blocks import Prompt
from kvrouter.index.cache import GUESS_SECONDS, Hit, WorkerCache
from kvrouter.vllm.kv_events import decode_batch
from tests.support.scripted import CLEARED, labels, removed, stored
from tests.support.stage import ids, prompt_of

X = ids(65)


def new_cache(blocks=1000):
    cache = WorkerCache()
    cache.describe("m", 16, 16 * blocks, 1000.0)
    return cache


def feed(cache, *events):
    for event in decode_batch(0, msgspec.msgpack.encode([1.0, events, 0])).events:
        cache.apply(event)
    return cache


def hit(cache, tokens=X, **fields):
    return cache.match(prompt_of(tokens, **fields)).gpu


def exact_cache(blocks=1000):
    return feed(new_cache(blocks), stored(ids(16, seed=99)))


def test_both_encodings_and_extra_fields_are_read_and_unknown_events_counted():
    first, second, third = (ids(33, seed) for seed in (1, 2, 3))
    as_array = ["BlockStored", labels(first), None, first[:32], 16, None, "GPU"]
    unreadable = [{"type": "BlockMoved"}, ["BlockMoved", 1], {"type": "BlockStored"}, 7, []]
    cache = feed(new_cache(), as_array, *unreadable, stored(second), stored(third, x_new=[1]))
    assert [hit(cache, tokens) for tokens in (first, second, third)] == [32, 32, 32]
    assert cache.counts["unreadable"] == 5
    feed(cache, ["BlockRemoved", labels(first)[1:], "GPU"])
    assert hit(cache, first) == 16
    feed(cache, ["AllBlocksCleared"])
    assert hit(cache, second) == 0


def test_hashes_may_be_bytes():
    hashes = [bytes([number]) * 32 for number in range(4)]
    cache = feed(new_cache(), stored(X[:32], block_hashes=hashes[:2]))
    feed(cache, stored(X, 2, block_hashes=hashes[2:], parent_block_hash=hashes[1]))
    assert hit(feed(cache, removed(X, block_hashes=hashes[3:]))) == 48


@given(
    st.recursive(
        st.none() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=3) | st.binary(max_size=9),
        lambda inner: st.lists(inner, max_size=4),
    ),
    st.sampled_from([*stored(X), "extra_keys", "lora_name", "lora_id", "group_idx", "kv_cache_spec_kind"]),
)
def test_a_field_of_any_shape_leaves_other_blocks_alone(value, field):
    cache = feed(exact_cache(), stored(X) | {field: value}, removed(X) | {field: value})
    assert hit(cache, ids(17, seed=99)) == 16


def test_the_last_token_is_always_computed():
    cache = feed(new_cache(), stored(X))
    assert [hit(cache, X[:length]) for length in (0, 16, 17, 64, 65)] == [0, 0, 16, 48, 64]


def test_adapters_and_salts_have_caches_of_their_own():
    cache = feed(
        new_cache(),
        stored(X[:16], block_hashes=[1], lora_name="a", extra_keys=[["a"]]),
        stored(X[:32], block_hashes=[2, 3], extra_keys=[["a"], None]),
        stored(X[:48], block_hashes=[4, 5, 6], lora_name="a", extra_keys=[["a", "a"], ["a"], ["a"]]),
        stored(X, block_hashes=[7, 8, 9, 10], lora_id=1),
    )
    variants = [{}, {"adapter": "a"}, {"salt": "a"}, {"adapter": "a", "salt": "a"}, {"salt": "b"}]
    assert [hit(cache, **variant) for variant in variants] == [0, 16, 32, 48, 0]
    assert prompt_of(X).keys("m", 16)[0] != prompt_of(X).keys("other", 16)[0]


def test_blocks_with_media_match_no_token_prompt():
    assert hit(feed(new_cache(), stored(X, extra_keys=[None, None, [["image", 3]], None]))) == 32


def test_a_block_stored_twice_is_gone_after_two_removals():
    cache = feed(new_cache(), stored(X), stored(X, 3), removed(X, 3))
    assert hit(cache) == 64
    assert hit(feed(cache, removed(X, 3))) == 48


def test_a_full_report_of_reused_blocks_needs_no_removal_of_its_own():
    assert hit(feed(new_cache(), stored(X), stored(X[:48]), stored(X), removed(X))) == 0


def test_only_one_full_attention_group_counts():
    chunked = {"group_idx": 0, "kv_cache_spec_kind": "chunked_local_attention"}
    cache = feed(
        new_cache(),
        stored(X, block_hashes=labels(X)[2:], **chunked),
        stored(X, group_idx=1, kv_cache_spec_kind="full_attention"),
        stored(X, group_idx=2, kv_cache_spec_kind="full_attention"),
        stored(X[:16], block_hashes=[1, 2], block_size=8, group_idx=1),
        removed(X, group_idx=0),
    )
    assert hit(cache) == 64
    assert hit(feed(cache, removed(X, group_idx=1))) == 0


def test_offloaded_blocks_keep_their_own_credit():
    placeholder = stored(X[:48], medium="CPU", token_ids=[], block_size=0)
    described = [stored(X[: 16 * (block + 1)], block, medium="STORAGE") for block in range(4)]
    cache = feed(new_cache(), stored(X), placeholder, *described, removed(X, 1))
    assert cache.match(prompt_of(X)) == Hit(gpu=16, cpu=32, storage=16)
    assert feed(cache, removed(X, medium="CPU")).match(prompt_of(X)) == Hit(gpu=16, storage=48)
    assert feed(cache, CLEARED).match(prompt_of(X)) == Hit()


def test_events_correct_the_block_size():
    assert hit(feed(new_cache(), stored(X, block_hashes=[1, 2], block_size=32)), X[:49]) == 32


def test_a_dispatch_counts_until_time_refutes_it():
    cache = exact_cache()
    cache.credit(prompt_of(X), now=0)
    cache.expire(GUESS_SECONDS - 1)
    assert hit(cache) == 64
    cache.expire(GUESS_SECONDS + 1)
    assert hit(cache) == 0


@pytest.mark.parametrize("make", [new_cache, exact_cache])
def test_a_confirmed_dispatch_is_left_to_the_events(make):
    cache = make()
    cache.credit(prompt_of(X), now=0)
    assert hit(feed(cache, stored(X), removed(X, 2))) == 32
    cache.expire(GUESS_SECONDS + 1)
    assert hit(cache) == 32


def test_a_served_prompt_is_held_even_if_no_event_says_so():
    cache = exact_cache(blocks=8)
    cache.credit(prompt_of(X), now=0)
    cache.confirm_served(prompt_of(X))
    cache.expire(GUESS_SECONDS + 1)
    assert hit(cache) == 64
    feed(cache, stored(ids(160, seed=7))).expire(GUESS_SECONDS + 1)
    assert hit(cache) == 0


def test_a_failed_dispatch_takes_back_only_its_own_credit():
    cache = new_cache()
    cache.credit(prompt_of(X[:33]), now=0)
    cache.withdraw(cache.credit(prompt_of(X), now=0))
    assert hit(cache) == 32


def test_an_orphan_is_anchored_by_the_prompt_just_sent():
    cache = exact_cache()
    cache.credit(prompt_of(X), now=0)
    feed(cache, stored(X, 3))
    cache.expire(GUESS_SECONDS + 1)
    assert (hit(cache), hit(cache, X[:48] + ids(20, seed=5))) == (64, 48)
    assert hit(feed(cache, removed(X, 2))) == 0
    assert cache.sizes()["gpu"] == 1


def test_an_orphan_of_generated_tokens_is_anchored_by_the_prompts_tail():
    cache = exact_cache()
    cache.credit(prompt_of(X[:58]), now=0)
    feed(cache, stored(X, 3))
    cache.expire(GUESS_SECONDS + 1)
    assert hit(cache) == 64


def test_an_orphan_that_fits_two_prefixes_or_none_is_dropped():
    cache, other = exact_cache(), ids(48, seed=5) + X[48:]
    for tokens in (X, other):
        cache.credit(prompt_of(tokens), now=0)
    feed(cache, stored(X, 3), stored(ids(64, seed=6), 1))
    cache.expire(GUESS_SECONDS + 1)
    assert (hit(cache), hit(cache, other), cache.counts["orphaned"]) == (0, 0, 2)


def test_without_events_the_cache_is_an_lru_of_the_workers_size():
    cache, (first, second, third) = new_cache(blocks=10), (ids(65, seed) for seed in (1, 2, 3))
    for tokens in (first, second, first, third):
        cache.credit(prompt_of(tokens), now=0)
    cache.expire(10**6)
    assert [hit(cache, tokens) for tokens in (first, second, third)] == [64, 32, 64]


def test_text_credit_ages_as_the_worker_fills_with_other_blocks():
    cache, text = exact_cache(blocks=8), Prompt(b"text" * 65)
    cache.credit(text, now=0)
    cache.expire(10**6)
    assert cache.match(text).gpu == 64
    feed(cache, stored(ids(160, seed=7))).expire(10**6)
    assert cache.match(text).gpu == 0


@pytest.mark.parametrize("events", ["none", "stores whose removals are lost"])
def test_the_index_levels_off(events):
    cache = new_cache(blocks=1000)
    for seed in range(20_000):
        tokens = ids(33, seed)
        cache.credit(prompt_of(tokens), now=0)
        if events != "none":
            feed(cache, stored(tokens))
    assert 900 <= sum(cache.sizes().values()) <= 1000
    assert len(cache.tiers[0].labels) <= 1000
    assert hit(cache, tokens) == 32


def test_a_new_start_time_drops_the_old_processs_blocks():
    cache = feed(new_cache(), stored(X))
    cache.describe("m", 16, 16_000, 1000.0)
    assert hit(cache) == 64
    cache.describe("m", 16, 16_000, 2000.0)
    assert hit(cache) == 0
