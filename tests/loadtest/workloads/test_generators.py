import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from kvrouter_loadtest.generators import SHAPES, generate
from kvrouter_loadtest.workloads.workload import Turn, Workload


def turns(workload):
    return [turn for session in workload.sessions for turn in session.turns]


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_workload_has_its_rate_and_an_id_for_every_block(shape):
    workload = generate(shape, rate=10, duration=100, seed=1)
    assert workload.rate == pytest.approx(10)
    assert workload.sessions[0].start == 0 and workload.sessions[-1].start == pytest.approx(100, rel=0.05)
    for turn in turns(workload):
        assert len(turn.hash_ids) == math.ceil(turn.input_length / workload.block_size)
        assert turn.output_length > 0


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_seed_alone_picks_the_prompts(shape):
    first = generate(shape, 5, 20, seed=1)
    assert first == generate(shape, 5, 20, seed=1)
    assert turns(first) == turns(generate(shape, 10, 20, seed=1, arrivals="bursty"))[: first.requests]
    openings = [{w.prompt(turn)[:16] for turn in turns(w)} for w in (first, generate(shape, 5, 20, seed=2))]
    assert not set.intersection(*openings)


@pytest.mark.parametrize(("arrivals", "variation"), [("poisson", 1), ("bursty", 3)])
def test_gaps_vary_as_the_arrivals_say(arrivals, variation):
    gaps = np.diff([session.start for session in generate(SHAPES["random"], 50, 100, 0, arrivals).sessions])
    assert gaps.std() / gaps.mean() == pytest.approx(variation, rel=0.1)


@pytest.mark.parametrize("rate", [0.001, 1])
def test_the_shortest_workload_is_one_session(rate):
    assert [session.start for session in generate(SHAPES["chat"], rate, 1).sessions] == [0]


def test_agents_grow_long_contexts_from_a_few_system_prompts():
    workload = generate(SHAPES["agents"], 10, 200)
    assert len({turn.hash_ids[: 12288 // workload.block_size] for turn in turns(workload)}) == 3
    assert 60_000 < max(turn.input_length for turn in turns(workload)) <= 116_000
    for earlier, later in pairwise(max(workload.sessions, key=lambda session: len(session.turns)).turns):
        assert workload.prompt(later).startswith(workload.prompt(earlier)) and later.think_seconds > 0


def test_documents_are_shared_unevenly_and_random_prompts_not_at_all():
    asked = turns(generate(SHAPES["documents"], 10, 200))
    (_, first), (_, second) = Counter(turn.hash_ids[0] for turn in asked).most_common(2)
    assert first / second == pytest.approx(2, rel=0.25)
    assert len({turn.hash_ids[-1] for turn in asked}) == 2000
    assert len({turn.hash_ids[0] for turn in turns(generate(SHAPES["random"], 10, 200))}) == 2000


def test_blocks_too_small_to_spell_an_id_still_differ():
    workload = Workload((), block_size=1)
    first, second = (workload.prompt(Turn(16, 1, tuple(range(at, at + 16)))) for at in (0, 4096))
    assert len(first) == 64 and first != second
