"""What a policy can do: hold, reorder, warm and refuse."""

import asyncio

import pytest

from kvrouter import Policy, Refuse, Send, Warm
from kvrouter.scheduling import queue
from kvrouter.scheduling.plans import Whole
from kvrouter_loadtest.emulator import emulated_fleet
from tests.routing.core import Core
from tests.support.stage import CHAT, chat, ids, until


class ShortestWhenIdle(Policy):
    def schedule(self, waiting, now):
        for request in sorted(waiting, key=lambda request: request.prompt_tokens):
            if not request.workers[0].in_flight:
                yield Send(request, request.workers[0])


def test_a_policy_can_hold_and_reorder_and_sees_its_own_decisions():
    core = Core("colocated", policy=ShortestWhenIdle())
    first, long, short = (core.submit(ids(length)) for length in (50, 900, 10))
    assert [flight.request for flight in core.workers[0].flights] == [first]
    core.scheduler.release(first)
    assert ([flight.request for flight in core.workers[0].flights], list(core.scheduler.waiting)) == (
        [short],
        [long],
    )


def test_held_requests_are_let_go_when_their_last_worker_fails():
    core = Core("colocated", policy=ShortestWhenIdle())
    core.submit([1]), core.submit([2])
    core.registry.set_healthy(core.workers[0], False)
    core.scheduler.run()
    assert (type(core.outcomes[-1]), core.scheduler.waiting) == (queue.Unavailable, {})


def test_the_queue_is_bounded(monkeypatch):
    monkeypatch.setattr(queue, "MAX_WAITING", 2)
    core = Core("colocated", policy=ShortestWhenIdle())
    for _ in range(4):
        core.submit([1])
    assert [type(outcome) for outcome in core.outcomes] == [Whole, Refuse]


@pytest.mark.parametrize(
    "decide",
    [
        lambda request: 1 / 0,
        lambda request: None,
        lambda request: Send(request, "w0"),
        lambda request: Send(request, request.workers[0], request.workers[1]),
        lambda request: Warm(request, request.workers[0], 10**9),
        lambda request: Refuse(request, float("nan")),
    ],
)
def test_a_broken_policy_strands_no_request_and_leaks_no_load(decide, caplog):
    class Broken(Policy):
        def schedule(self, waiting, now):
            return map(decide, waiting)

    core = Core("colocated", "colocated", policy=Broken(), fallback=True)
    assert [core.place([1]), core.place([1])] == [[0], [1]]
    assert [worker.in_flight for worker in core.workers] == [1, 1]
    assert caplog.text.count("The policy failed") == 1


def test_without_the_fallback_a_policys_error_is_raised():
    class Broken(Policy):
        def choose(self, request, workers):
            return 1 / 0

    with pytest.raises(ZeroDivisionError):
        Core("colocated", policy=Broken()).place([1])


async def test_a_refusal_after_a_wait_is_a_429(stage):
    class Impatient(Policy):
        def schedule(self, waiting, now):
            return (Refuse(request, 2.5) for request in waiting if now > request.arrival + 0.1)

    worker = await stage.worker()
    response = await (await stage.router(worker, policy=Impatient())).post(CHAT, json=chat())
    assert (response.status_code, response.headers["retry-after"], worker.requests) == (429, "3", [])


async def test_a_held_request_goes_when_the_worker_is_free(stage):
    worker = await stage.worker(lambda exchange: asyncio.sleep(0))
    router = await stage.router(worker, policy=ShortestWhenIdle())
    pending = asyncio.gather(*(router.post(CHAT, json=chat()) for _ in range(2)))
    await until(lambda: router.metric("kvrouter_waiting_requests"))
    for number in (1, 2):
        await until(lambda: len(worker.requests) == number)  # noqa: B023
        worker.requests[-1].reply({})
    assert [response.status_code for response in await pending] == [200, 200]


async def test_warming_fills_the_cache_and_leaves_the_usage_true(stage):
    slices = []

    class Slicing(Policy):
        def schedule(self, waiting, now):
            for request in waiting:
                worker = request.workers[0]
                end = worker.cached_tokens(request) + 1024
                slices.append(end)
                yield Warm(request, worker, end) if end < request.warmable_tokens else Send(request, worker)

    fleet = await stage.stack.enter_async_context(emulated_fleet(1))
    router = await stage.router(*fleet.workers, policy=Slicing())
    await router.complete(ids(3000)[:129], model="emulated", cache_salt="s")
    usage = (await router.complete(ids(3000), model="emulated", cache_salt="s")).json()["usage"]
    assert slices == [1024, 1152, 2176, 3200]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (3000, 128)
    assert router.idle()


def test_no_slice_is_offered_that_would_cache_nothing_new():
    core, tokens = Core("colocated"), list(range(40))
    request = core.submit(tokens)
    assert (core.workers[0].cached_tokens(request), core.workers[0].prefix_within(request, 0.0)) == (32, 0)
