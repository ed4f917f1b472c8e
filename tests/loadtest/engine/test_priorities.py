"""vLLM's priority scheduling, and an engine that is slow or stalls."""

import pytest

from kvrouter_loadtest.engine import Engine, EngineConfig, Sequence, VirtualClock
from kvrouter_loadtest.workloads.workload import filler


def run(config, *sequences, prepare=lambda engine: None):
    clock = VirtualClock()
    engine = Engine(config, clock)
    prepare(engine)
    for sequence in sequences:
        engine.submit(sequence)
    clock.run()
    return engine


def sequence(seed, prompt=100, answer=10, priority=0):
    return Sequence(filler(seed, prompt + answer), prompt, priority=priority)


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2]), ("priority", [1, 2, 0])])
def test_the_lowest_priority_is_admitted_first(policy, order):
    sequences = [sequence(number, priority=each) for number, each in enumerate((5, -1, 0))]
    run(EngineConfig(max_num_seqs=1, scheduling_policy=policy), *sequences)
    assert sorted(range(3), key=lambda number: sequences[number].token_times[0]) == order


@pytest.mark.parametrize(("policy", "first_done"), [("fcfs", 0), ("priority", 1)])
def test_the_highest_priority_is_preempted_first(policy, first_done):
    clock = VirtualClock()
    engine = Engine(EngineConfig(cache_tokens=1024, scheduling_policy=policy), clock)
    sequences = [sequence(1, answer=700, priority=1), sequence(2, answer=700)]
    engine.submit(sequences[0])
    clock.call_at(0.1, lambda: engine.submit(sequences[1]))
    clock.run()
    assert engine.counters.preemptions
    assert min((0, 1), key=lambda number: sequences[number].token_times[-1]) == first_done


def test_slowness_scales_every_step_and_a_stall_puts_them_off():
    plain, slow, stalled = (sequence(1, answer=200) for _ in range(3))
    run(EngineConfig(), plain)
    run(EngineConfig(), slow, prepare=lambda engine: setattr(engine, "slowness", 3))
    run(EngineConfig(), stalled, prepare=lambda engine: engine.stall(5))
    assert slow.token_times[-1] == pytest.approx(3 * plain.token_times[-1])
    assert stalled.token_times[-1] == pytest.approx(5 + plain.token_times[-1])
