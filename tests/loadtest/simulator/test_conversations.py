"""Retries, conversations that give up, and the share of turns that a search must complete."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest

from kvrouter import Policy, Refuse, Send
from kvrouter_loadtest.engine import EngineConfig
from kvrouter_loadtest.reports.measures import Slo
from kvrouter_loadtest.simulator import Client, Fleet, Simulation
from kvrouter_loadtest.simulator.search import Goal, trial
from kvrouter_loadtest.simulator.simulation import TOO_LONG
from kvrouter_loadtest.workloads.conversation import GAVE_UP, ConversationSummary
from kvrouter_loadtest.workloads.retries import retry_delay
from kvrouter_loadtest.workloads.workload import Session, Turn, Workload

FLEET = Fleet(EngineConfig(block_size=256), workers=1)
TURNS = tuple(Turn(length, 2, (1,), think_seconds=1.0) for length in (100, 200, 300))


class Refuser(Policy):
    """Refuses the first tries of prompts of one length."""

    def __init__(self, length, times=math.inf, retry_after=5.0):
        self.length, self.times, self.retry_after = length, times, retry_after
        self.tries = []

    def schedule(self, waiting, now):
        for request in waiting:
            if request.prompt_tokens == self.length:
                self.tries.append(request.arrival)
                if len(self.tries) <= self.times:
                    yield Refuse(request, self.retry_after)
                    continue
            yield Send(request, request.workers[0])


def play(policy, turns=TURNS, **client):
    return Simulation(Workload((Session(0, turns),)), FLEET, policy, [Client(**client)]).run()


def test_a_turn_is_retried_when_it_was_told_to_and_waits_from_its_first_try():
    policy = Refuser(200, times=2)
    result = play(policy)
    assert [later - earlier for earlier, later in pairwise(policy.tries)] == pytest.approx([5, 5], abs=0.1)
    assert [outcome.ttft for outcome in result.outcomes] == pytest.approx([0, 10, 0], abs=0.2)
    (conversation,) = result.conversations
    assert conversation.seconds == pytest.approx(12, abs=0.3)
    assert conversation.offered_at() == pytest.approx([0, 1, 2], abs=0.1)


@pytest.mark.parametrize(
    ("length", "errors", "never_began"),
    [(100, ["HTTP 429", GAVE_UP, GAVE_UP], 1), (200, [GAVE_UP, "HTTP 429", GAVE_UP], 0)],
)
def test_a_third_refusal_misses_all_the_turns(length, errors, never_began):
    policy = Refuser(length)
    result = play(policy)
    assert (len(policy.tries), [outcome.error for outcome in result.outcomes]) == (3, errors)
    summary = ConversationSummary.of(result.conversations)
    assert (summary.never_began, summary.broken_off) == (never_began, 1 - never_began)
    assert math.isnan(summary.seconds.p50)


@pytest.mark.parametrize(
    ("retry_after", "client", "served"),
    [(120, {}, True), (121, {}, False), (121, {"max_retry_after": math.inf}, True)],
)
def test_a_client_waits_only_so_long(retry_after, client, served):
    result = play(Refuser(100, 1, retry_after), **client)
    assert [outcome.served for outcome in result.outcomes] == [served] * 3


def test_with_no_retry_after_the_backoff_doubles():
    assert 0.375 <= retry_delay(0, 0) <= 0.5 and 0.75 <= retry_delay(1, 0) <= 1


def test_single_requests_are_not_retried():
    policy = Refuser(100)
    result = play(policy, TURNS[:1])
    assert (len(policy.tries), result.outcomes[0].error, result.conversations) == (1, "HTTP 429", ())


def test_a_turn_that_is_too_long_ends_no_conversation():
    result = play(Refuser(0), (TURNS[0], replace(TURNS[1], input_length=10**6), TURNS[2]))
    assert [outcome.error for outcome in result.outcomes] == [None, TOO_LONG, None]


@pytest.mark.parametrize(("refused", "passes"), [(1, True), (3, False)])
def test_a_trial_needs_97_percent_of_the_offered_turns_completed(refused, passes):
    doomed = (replace(TURNS[0], input_length=50), TURNS[1])
    sessions = tuple(Session(n, doomed if 20 <= n < 20 + refused else TURNS[:2]) for n in range(50))
    result = trial(Workload(sessions), FLEET, Refuser(50, retry_after=1), Goal(Slo(ttft=3), attainment=0.9))
    assert (result is not None) == passes


def test_a_wait_within_the_slo_cannot_fail_a_trial_by_moving_a_turn_past_its_end():
    first = replace(TURNS[0], output_length=1)
    pauses = {0: 1, 10: 1, 20: 9.999, 30: 1}
    sessions = [
        Session(start, (first, replace(first, think_seconds=pause))) for start, pause in pauses.items()
    ]
    result = trial(Workload(tuple(sessions)), FLEET, Refuser(0), Goal(Slo(ttft=3)))
    assert len(result.outcomes) == 6
