import random
from itertools import pairwise

import pytest

from kvrouter_loadtest.engine import LLAMA_3_1_8B, BlocksOffloaded, BlocksStored, OffloadedRemoved
from kvrouter_loadtest.engine.offload import CpuTier
from tests.loadtest.engine.test_engine import BLOCK, Rig

BLOCK_BYTES = BLOCK * LLAMA_3_1_8B.kv_bytes_per_token
PROMPT = range(10 * BLOCK + 1)


def tiered(blocks=16, cpu_blocks=64, blocks_per_second=10, **settings):
    return Rig(
        blocks=blocks,
        kv_offloading_size=cpu_blocks * BLOCK_BYTES / 2**30,
        host_bytes_per_second=blocks_per_second * BLOCK_BYTES,
        **settings,
    )


def evicted(**settings):
    """PROMPT's ten full blocks are in the tier, and none is on the GPU."""
    rig = tiered(**settings)
    rig.serve(PROMPT)
    rig.serve(range(5000, 5000 + 16 * BLOCK - 1))
    return rig


def test_the_least_recent_prompt_loses_its_tail_first():
    tier = CpuTier(6)
    tier.store([1, 2, 3])
    tier.store([11, 12, 13])
    assert tier.store([1, 2]) == []
    assert tier.store([21, 22]) == [OffloadedRemoved([3, 13]), BlocksOffloaded([21, 22])]
    assert [tier.match(prompt, 3) for prompt in ([1, 2, 3], [11, 12, 13])] == [2, 2]


def test_a_prompt_longer_than_the_tier_keeps_its_head():
    assert CpuTier(2).store([1, 2, 3]) == [BlocksOffloaded([1, 2])]


def test_answers_are_not_offloaded():
    rig = tiered()
    rig.serve(range(2 * BLOCK), output=3 * BLOCK)
    assert rig.engine.offloaded_bytes == 2 * BLOCK_BYTES


@pytest.mark.parametrize(("gpus", "seconds"), [(1, 1.0), (2, 0.5)])
def test_a_load_takes_its_bytes_over_the_links_of_all_gpus(gpus, seconds):
    rig = evicted(tensor_parallel_size=gpus)
    again = rig.serve(PROMPT)
    assert again.cached_tokens == 10 * BLOCK
    assert again.token_times[0] - again.arrived_at == pytest.approx(seconds, abs=0.02)
    assert rig.engine.counters.load_seconds == pytest.approx(seconds, abs=0.002)


def test_only_what_the_gpu_lacks_is_loaded_and_the_counters_add_up():
    rig = tiered()
    prompts = [PROMPT, range(5000, 5000 + 10 * BLOCK - 1), PROMPT]
    for prompt in prompts:
        rig.serve(prompt)
    counters = rig.engine.counters
    assert (counters.hit_tokens, counters.loaded_tokens) == (6 * BLOCK, 4 * BLOCK)
    assert counters.computed_tokens + 10 * BLOCK == sum(map(len, prompts))
    assert counters.load_bytes == 4 * BLOCK_BYTES


def test_a_load_stalls_no_stream():
    rig = evicted()
    stream = rig.submit([7000], output=4 * BLOCK)
    loading = rig.submit(PROMPT)
    rig.run_for(0.1)
    assert (rig.engine.num_running, rig.engine.num_pulling) == (1, 1)
    rig.run_for(5)
    assert stream.token_times[-1] < loading.token_times[0]
    assert max(later - earlier for earlier, later in pairwise(stream.token_times)) < 0.01


def test_an_abort_waits_for_the_load_and_leaves_its_blocks_cached():
    rig = evicted()
    loading = rig.submit(PROMPT)
    rig.run_for(0.1)
    rig.engine.abort(loading)
    rig.run_for(0.1)
    assert loading.finish_reason is None and rig.engine.kv_usage > 0
    rig.run_for(5)
    assert (loading.finish_reason, len(loading.token_times), rig.engine.kv_usage) == ("abort", 0, 0)
    rig.serve(PROMPT)
    assert rig.engine.counters.hit_tokens == 10 * BLOCK


def test_a_preempted_sequence_loads_its_prompt_again_and_is_counted_once():
    rig = tiered()
    first = rig.submit(range(4 * BLOCK), output=11 * BLOCK)
    second = rig.submit(range(5000, 5000 + 6 * BLOCK), output=4 * BLOCK)
    rig.run_for(20)
    counters = rig.engine.counters
    assert (first.finish_reason, second.finish_reason, counters.preemptions) == ("length", "length", 1)
    assert counters.load_bytes == 5 * BLOCK_BYTES
    assert (counters.computed_tokens, counters.loaded_tokens, second.cached_tokens) == (10 * BLOCK, 0, 0)


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize("seed", range(6))
def test_blocks_are_conserved_under_loads_aborts_and_preemptions(seed, policy):
    rng = random.Random(seed)
    rig = tiered(
        blocks=24,
        cpu_blocks=48,
        blocks_per_second=200,
        max_num_batched_tokens=64,
        scheduling_policy=policy,
        stepwise=False,
    )
    sequences = []
    for _ in range(150):
        start = 1000 * rng.randrange(7)
        prompt = range(start, start + rng.randint(1, 14 * BLOCK))
        sequences.append(rig.submit(prompt, rng.randint(1, 5 * BLOCK), priority=rng.randrange(3)))
        rig.run_for(rng.expovariate(8))
        if rng.random() < 0.2:
            rig.engine.abort(rng.choice(sequences[-5:]))
    rig.run_for(600)

    engine = rig.engine
    counters = engine.counters
    assert counters.loaded_tokens and counters.preemptions
    assert all(sequence.finish_reason for sequence in sequences)
    assert (engine.kv_usage, engine.num_running, engine.num_waiting) == (0, 0, 0)
    admitted = sum(each.prompt_length for each in sequences if each.scheduled_at is not None)
    assert counters.computed_tokens + counters.hit_tokens + counters.loaded_tokens == admitted
    gpu = set()
    cpu = set()
    for event in rig.events:
        blocks = set(event.hashes)
        tier = cpu if isinstance(event, BlocksOffloaded | OffloadedRemoved) else gpu
        if isinstance(event, BlocksStored | BlocksOffloaded):
            assert blocks.isdisjoint(tier)
            tier |= blocks
            assert blocks <= gpu
        else:
            assert blocks <= tier
            tier -= blocks
        assert len(gpu) <= 24 and len(cpu) <= 48
    assert len(cpu) == 48
