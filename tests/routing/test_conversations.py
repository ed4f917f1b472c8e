"""Which requests continue a conversation, and what each worker's live set is."""

import random

import msgspec
import pytest

from kvrouter.scheduling import conversations
from kvrouter.scheduling.conversations import MAX_RUNNING_SECONDS, News
from kvrouter.scheduling.peers import Peers
from kvrouter.vllm.kv_events import Cleared
from tests.routing.core import Core
from tests.support.stage import ids

SYSTEM = ids(4100, 1)
# What a template puts after each message.
ASSISTANT = [7, 8, 9, 10, 11]


def turn(core, tokens, **options):
    """Serves it to its end."""
    request = core.submit(tokens, **options)
    request.plan.answer.flight.timed = False
    core.scheduler.release(request, completed=True)
    core.scheduler.end(request)
    return request


def relation(request):
    return {(True, False): "continues", (False, True): "begins", (False, False): "unsure"}[
        request.continues, request.begins
    ]


def live(core):
    return [(worker.live_conversations, worker.live_tokens) for worker in core.workers]


@pytest.fixture
def core():
    return Core("colocated", "colocated")


@pytest.mark.parametrize("seed", range(20))
def test_conversations_with_one_system_prompt_are_told_apart_in_any_order(core, seed):
    rng = random.Random(seed)
    system = SYSTEM[: rng.choice([0, 70, 1024, 4100])]
    prompts = {}
    for step in range(60):
        name = rng.randrange(8)
        is_later = name in prompts
        prompts[name] = prompts.get(name, system) + ids(rng.randint(64, 900), 100 + step) + ASSISTANT
        assert turn(core, prompts[name]).continues == is_later
    assert sum(worker.live_conversations for worker in core.workers) == len(prompts)


def test_a_shared_system_prompt_begins_a_conversation_and_is_live_once(core):
    requests = [turn(core, SYSTEM + ids(100, 2 + number), only=0) for number in range(4)]
    assert [relation(each) for each in requests] == ["begins", "unsure", "begins", "begins"]
    assert live(core) == [(4, 4096 + 4 * 104), (0, 0)]


def test_a_session_or_user_is_no_conversation(core):
    assert [turn(core, ids(500, seed), session=1).begins for seed in (1, 2)] == [True, True]


def test_a_think_tag_that_the_next_turn_leaves_out(core):
    for length in range(250, 270):
        first = ids(length, length)
        turn(core, [*first, 1, 2, 3, 4])
        assert turn(core, first + ids(40, 2)).continues


def test_an_agent_that_ends_each_prompt_with_a_reminder(core):
    history = ids(5000, 1)
    seen = []
    for number in range(4):
        seen.append(relation(turn(core, history + ids(300, 50), only=0)))
        history = history + ids(800, 2 + number)
    assert seen == ["begins", "unsure", "continues", "continues"]
    assert live(core)[0] == (1, 5000 + 3 * 800 + 300)


def test_a_history_from_which_reasoning_was_dropped(core):
    kept = SYSTEM + ids(2000, 2)
    turn(core, SYSTEM)
    turn(core, kept + ids(9000, 3))
    assert turn(core, kept + ids(500, 4)).continues


def test_a_body_with_an_earlier_answer_never_begins(core):
    assert relation(turn(core, ids(900, 1), has_history=True)) == "unsure"


def test_the_same_first_prompt_again_is_one_conversation(core):
    assert [relation(turn(core, SYSTEM, only=0)) for _ in range(2)] == ["begins", "unsure"]
    assert live(core)[0] == (1, 4100)


def test_the_live_set_follows_a_conversation_that_moves_and_lapses(core):
    turn(core, SYSTEM, only=0)
    running = core.decoding(SYSTEM + ids(900, 2), only=1)
    assert live(core) == [(0, 0), (1, 5000)]
    core.now = 200
    core.scheduler.conversations.expire()
    assert live(core) == [(0, 0), (1, 5000)]
    core.scheduler.end(running)
    core.now = 261
    core.scheduler.conversations.expire()
    assert live(core) == [(0, 0), (0, 0)]
    assert turn(core, SYSTEM + ids(900, 2) + ids(50, 3)).continues


def test_a_prompt_that_got_no_answer_is_not_live(core):
    core.scheduler.end(core.submit(ids(50_000)))
    assert live(core) == [(0, 0), (0, 0)]


def test_the_time_for_which_one_is_live_is_learned(core):
    prompt = ids(100)
    for number in range(conversations.PAUSES + 1):
        prompt = prompt + ids(20, 1 + number)
        turn(core, prompt)
        core.now += 8 if number % 50 else 250
    assert core.scheduler.conversations.live_seconds == 8


def test_only_a_live_conversations_loss_counts_as_evicted(core):
    prompt = ids(8000)
    losses = []
    for number, (is_cleared, pause) in enumerate([(False, 1), (False, 1), (True, 1), (True, 100)]):
        if is_cleared:
            core.workers[0].cache.apply(Cleared())
        core.now += pause
        prompt = prompt + ids(1000, 1 + number)
        losses.append(turn(core, prompt, only=0).evicted_tokens)
    assert losses == [0, 0, 10_000, 0]


def test_what_is_remembered_is_bounded(core, monkeypatch):
    monkeypatch.setattr(conversations, "MAX_CONVERSATIONS", 10)
    monkeypatch.setattr(conversations, "MAX_BLOCKS", 100)
    for seed in range(50):
        turn(core, SYSTEM[:256] + ids(100, 2 + seed), only=0)
    assert live(core)[0][0] == 10
    for seed in range(50):
        turn(core, ids(20 * 256 + 10, 100 + seed), only=0)
    assert live(core)[0] == (5, 5 * 5130)
    assert len(core.scheduler.conversations._turns._by_key) == 100


class Replicas:
    def __init__(self):
        self.cores = [Core("colocated", "colocated") for _ in range(2)]
        self._peers = [
            Peers(str(number), core.registry, core.scheduler, core.clock, lambda: frozenset(["fleet"]))
            for number, core in enumerate(self.cores)
        ]
        self.gossip()
        self.gossip()

    def gossip(self):
        for speaker, listener in (self._peers, reversed(self._peers)):
            if report := speaker.make_report():
                listener.take(msgspec.msgpack.decode(msgspec.msgpack.encode(report), type=type(report)))


def test_turns_may_go_to_any_replica():
    replicas = Replicas()
    prompt = SYSTEM
    for number in range(5):
        assert turn(replicas.cores[number % 2], prompt, only=1).continues == (number > 0)
        replicas.gossip()
        assert [live(core) for core in replicas.cores] == [[(0, 0), (1, len(prompt))]] * 2
        prompt = prompt + ids(300, 2 + number)


def test_a_turn_whose_replica_died_lapses():
    replicas = Replicas()
    dead, survivor = replicas.cores
    dead.decoding(SYSTEM, only=0)
    replicas.gossip()
    seen = []
    for seconds in (MAX_RUNNING_SECONDS + 1, 61):
        survivor.now += seconds
        survivor.scheduler.conversations.expire()
        seen.append(live(survivor)[0])
    assert seen == [(1, 4100), (0, 0)]


def test_a_report_that_contradicts_itself_is_unreadable():
    with pytest.raises(msgspec.DecodeError, match="contradict"):
        msgspec.convert(["turn", [[1], 9, 600, 600, 5], "w0", None, False, False], News)
