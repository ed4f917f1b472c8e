"""Conversations over HTTP: what a policy is told of each API's turns, and what a held one's client sees."""

import asyncio
import json

import anthropic
import openai
import pytest

from kvrouter import Policy
from kvrouter.http.headers import RequestHead
from kvrouter.protocols.routes import ROUTES
from kvrouter_loadtest.emulator import MODEL_NAME, emulated_fleet
from kvrouter_loadtest.workloads.vocabulary import to_text
from kvrouter_loadtest.workloads.workload import filler
from kvrouter_policies.goodput.pace import Pace
from kvrouter_policies.goodput.pressure import Pressure
from tests.support.stage import CHAT, until

SYSTEM = to_text(filler(1, 2000))


class Watching(Policy):
    def __init__(self):
        self.seen = []

    def choose(self, request, workers):
        self.seen.append(request.continues)
        return workers[0]


def words(seed, count=30):
    return to_text(filler(seed, count))


async def chat_turn(router, messages):
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="none") as client:
        messages = [{"role": "system", "content": SYSTEM}, *messages]
        reply = await client.chat.completions.create(model=MODEL_NAME, messages=messages, max_tokens=8)
        return reply.choices[0].message.content


async def messages_turn(router, messages):
    async with anthropic.AsyncAnthropic(base_url=router.url, api_key="none") as client:
        reply = await client.messages.create(model=MODEL_NAME, system=SYSTEM, messages=messages, max_tokens=8)
        return reply.content[0].text


async def responses_turn(router, messages):
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="none") as client:
        reply = await client.responses.create(
            model=MODEL_NAME, instructions=SYSTEM, input=messages, max_output_tokens=8, store=False
        )
        return reply.output_text


@pytest.fixture
async def workers(stage):
    return (await stage.stack.enter_async_context(emulated_fleet(1, speed=20))).workers


@pytest.mark.parametrize("send", [chat_turn, messages_turn, responses_turn])
async def test_turns_that_alternate_between_replicas_are_recognized(stage, workers, redis, send):
    policies = [Watching(), Watching()]
    routers = [await stage.router(*workers, policy=policy, redis_url=redis.url) for policy in policies]
    for router in routers:
        await router.reaches(1, "kvrouter_other_replicas")
        await until(lambda router=router: router.inner._scheduler.conversations._news is not None)
    histories = [[], [], []]
    for number, router in enumerate(routers):
        for name, history in enumerate(histories):
            history.append({"role": "user", "content": words(10 + 10 * name + number)})
            history.append({"role": "assistant", "content": await send(router, history)})
        for each in routers:
            await each.reaches(3, "kvrouter_worker_live_conversations")
    assert [policy.seen for policy in policies] == [[False] * 3, [True] * 3]


async def test_the_client_and_the_operator_are_told_of_a_wait(stage, workers, monkeypatch):
    expected_wait = 1.0
    has_room = False
    monkeypatch.setattr(Pressure, "is_high", lambda *_: True)
    monkeypatch.setattr(Pace, "has_room", lambda *_: has_room)
    monkeypatch.setattr(Pace, "expected_wait", lambda *_: expected_wait)
    router = await stage.router(*workers, slo_ttft_ms=20_000)

    def ask(*messages):
        return router.post(CHAT, json={"model": MODEL_NAME, "messages": messages, "max_tokens": 2})

    held = asyncio.create_task(ask({"role": "user", "content": words(1, 500)}))
    await router.reaches(1, "kvrouter_held_requests", reason="new conversation")
    assert (await router.status())["waiting_by_reason"] == {"new conversation": 1}

    expected_wait = 100.0
    refused = await ask({"role": "user", "content": words(2, 500)})
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "100")
    # This router has never seen its earlier turns.
    history = [{"role": role, "content": words(3, 500)} for role in ("user", "assistant", "user")]
    assert (await ask(*history)).status_code == 200

    has_room = True
    assert (await held).status_code == 200
    assert await router.metric("kvrouter_held_requests") == 0


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        (CHAT, {"messages": [{"role": "user", "content": '{"role": "assistant"}'}]}, False),
        ("/v1/messages", {"messages": [{"role": "assistant", "content": "a"}]}, True),
        ("/v1/responses", {"input": "a"}, False),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, True),
        ("/v1/responses", {"input": [{"type": "function_call", "call_id": "1"}]}, True),
    ],
)
def test_which_bodies_have_a_history(path, fields, expected):
    request = ROUTES[path].read(RequestHead("POST", path=path), json.dumps(fields).encode())
    assert request.has_history == expected
