from array import array
from itertools import pairwise

import pytest

from kvrouter_loadtest.workloads.chat_sessions import ChatShape, chat_sessions
from kvrouter_loadtest.workloads.workload import WORD_IDS, Turn, Workload, filler


def test_prompts_agree_exactly_as_far_as_their_block_ids():
    workload = Workload((), block_size=512)
    # These two ids draw the same filler.
    first, second = (array("I", workload.prompt(Turn(700, 1, (0, last)))) for last in (1, 1 + 2**16))
    assert len(first) == len(second) == 700
    assert first[:512] == second[:512] and first[512:516] != second[512:516]
    assert all(token in WORD_IDS for token in first + second)


def test_filler_has_any_length():
    assert len(array("I", filler(2**63, 300_000))) == 300_000


def test_chat_sessions_depend_on_the_seed_alone():
    first, again, other = (chat_sessions(ChatShape(), 2, 10, seed) for seed in (1, 1, 2))
    assert first == again != other


def test_chat_sessions_grow_from_shared_system_prompts():
    workload = chat_sessions(ChatShape(), 5, 200, seed=0)
    turns = [turn for session in workload.sessions for turn in session.turns]
    assert len(workload.sessions) == pytest.approx(1000, rel=0.1)
    assert sum(turn.input_length for turn in turns) / len(turns) == pytest.approx(10_000, rel=0.1)
    assert len({turn.hash_ids[:16] for turn in turns}) == 4
    assert len({turn.hash_ids[16] for turn in turns}) == len(workload.sessions)
    for earlier, later in pairwise(max(workload.sessions, key=lambda session: len(session.turns)).turns):
        assert workload.prompt(later).startswith(workload.prompt(earlier))
        assert later.input_length > earlier.input_length + earlier.output_length
