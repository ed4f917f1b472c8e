import asyncio
import socket
import time
from itertools import pairwise

import pytest

from kvrouter_loadtest.bench.client import stream_request
from kvrouter_loadtest.bench.replay import replay
from kvrouter_loadtest.emulator import MODEL_NAME, emulated_fleet
from kvrouter_loadtest.engine import EngineConfig
from kvrouter_loadtest.workloads.conversation import GAVE_UP
from kvrouter_loadtest.workloads.workload import Session, Turn, Workload

OK = b"HTTP/1.1 200 OK\r\n\r\n"
ROLE = b'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'
TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\r\n\r\n'
BLANK = b'data: {"choices": [{"text": ""}]}\n\n'
STOP = b'data: {"choices": [{"text": "", "finish_reason": "length"}]}\n\n'
DONE = b"data: [DONE]\n\n"
TURNS = (Turn(100, 40, (1, 2)), Turn(200, 10, (1, 2, 3, 4), think_seconds=0.05))


async def run(session, model=MODEL_NAME, **options):
    outcomes = []
    async with emulated_fleet(1, EngineConfig(block_size=16), speed=10) as fleet:
        await replay(Workload((session,), block_size=64), fleet.urls[0], model, outcomes.append, **options)
    return outcomes


async def test_a_trace_goes_as_token_ids():
    outcomes = await run(Session(0, TURNS))
    sizes = [(each.prompt_tokens, each.cached_tokens, len(each.token_times)) for each in outcomes]
    assert sizes == [(100, 0, 40), (200, 96, 10)]
    assert all(later.arrival >= earlier.token_times[-1] + 0.05 for earlier, later in pairwise(outcomes))


async def test_a_chat_sends_the_real_answer_back():
    first, second = await run(Session(0, TURNS, system_length=64))
    # The template adds three tokens a message, and two for the answer to come.
    assert (first.prompt_tokens, second.prompt_tokens, second.cached_tokens) == (108, 214, 144)


async def test_a_turn_due_after_the_end_is_not_sent():
    assert len(await run(Session(0, TURNS), duration=0.04)) == 1


async def test_a_refusal_that_ends_a_session_does_not_lighten_what_was_offered():
    assert [outcome.error for outcome in await run(Session(0, TURNS, 64), "other")] == ["HTTP 404", GAVE_UP]


async def answered_with(response):
    async def answer(reader, writer):
        await reader.readuntil(b"}}")
        for start in range(0, len(response), 7):
            if not writer.is_closing():
                writer.write(response[start : start + 7])
            await asyncio.sleep(0)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        return await stream_request(url, {}, arrival=time.monotonic() - 100)


@pytest.mark.parametrize(
    ("response", "tokens", "error"),
    [
        (OK + b": keep-alive\n\n" + ROLE + TOKEN + TOKEN + DONE, 2, None),
        (OK + TOKEN + STOP, 1, None),
        (OK + TOKEN + STOP.replace(b"length", b"abort") + DONE, 1, "finish_reason abort"),
        (OK + TOKEN, 1, "stream cut short"),
        (OK + TOKEN + b'data: {"error": {}}\n\n' + DONE, 1, "error event"),
        (OK + ROLE + DONE, 0, "empty answer"),
        (OK + b"data: {\n\n", 0, "malformed response"),
        (b"HTTP/1.1 429 Too Many Requests\r\n\r\n", 0, "HTTP 429"),
    ],
)
async def test_only_a_whole_stream_is_served(response, tokens, error):
    outcome, text = await answered_with(response)
    assert (outcome.output_tokens, text, outcome.error) == (tokens, "a" * tokens, error)
    assert not outcome.served or outcome.ttft >= 100


async def test_tokens_without_text_are_timed():
    outcome, text = await answered_with(OK + TOKEN + BLANK + STOP + DONE)
    assert (len(outcome.token_times), text) == (2, "a")
    usage = b'data: {"choices": [], "usage": {"completion_tokens": 1}}\n\n'
    assert (await answered_with(OK + STOP + usage + DONE))[0].served


async def test_a_refused_connection_is_an_outcome():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        outcome, _ = await stream_request(f"http://127.0.0.1:{deaf.getsockname()[1]}/", {}, arrival=0)
    assert (outcome.served, outcome.error) == (False, "ConnectionRefusedError")
