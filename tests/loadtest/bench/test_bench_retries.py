"""Bench's conversations retry and give up as the simulator's do."""

import asyncio
import math
import re
import time
from contextlib import asynccontextmanager, suppress
from email.utils import formatdate

import pytest

from kvrouter_loadtest.bench.replay import replay
from kvrouter_loadtest.bench.retry_after import read_retry_after
from kvrouter_loadtest.workloads.conversation import GAVE_UP
from kvrouter_loadtest.workloads.workload import Session, Turn, Workload

CUT = b'HTTP/1.1 200 OK\r\n\r\ndata: {"choices": [{"text": "a"}]}\n\n'
OK = CUT + b"data: [DONE]\n\n"
BUSY = b"HTTP/1.1 429 Busy\r\nRetry-After: 500\r\nRetry-After-Ms: 20\r\n\r\n"
GONE_FOR_LONG = b"HTTP/1.1 503 Down\r\nRetry-After: 121\r\n\r\n"
INVALID = b"HTTP/1.1 400 Bad\r\n\r\n"
TURN = Turn(10, 1, (1,))


@asynccontextmanager
async def endpoint(script):
    """Gives the responses in turn, and must be asked for exactly those."""
    bodies = []

    async def answer(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        bodies.append(await reader.readexactly(int(re.search(rb"Length: (\d+)", head)[1])))
        writer.writelines(script[len(bodies) - 1 : len(bodies)])
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", bodies
    assert len(bodies) == len(script)


async def play(script, turns=3):
    outcomes = []
    async with endpoint(script) as (url, bodies):
        await replay(Workload((Session(0, (TURN,) * turns, system_length=4),)), url, "m", outcomes.append)
    return outcomes, bodies


async def test_a_retry_is_the_same_request_and_waits_from_the_first_try():
    outcomes, bodies = await play([OK, BUSY, BUSY, OK, OK])
    assert [outcome.served for outcome in outcomes] == [True] * 3
    assert outcomes[1].ttft >= 0.04 and bodies[1] == bodies[2] == bodies[3] != bodies[4]


@pytest.mark.parametrize(
    ("script", "errors"),
    [
        ([OK, BUSY, BUSY, BUSY], [GAVE_UP, "HTTP 429", GAVE_UP]),
        ([GONE_FOR_LONG], ["HTTP 503", GAVE_UP, GAVE_UP]),
        ([OK, CUT], [GAVE_UP, "stream cut short", GAVE_UP]),
        ([OK, b"", OK, OK], [None, None, None]),
        ([OK, INVALID, OK], [None, "HTTP 400", None]),
    ],
)
async def test_what_a_failure_does_to_its_conversation(script, errors):
    outcomes, _ = await play(script)
    assert [outcome.error for outcome in outcomes] == errors


async def test_single_requests_are_not_retried():
    (outcome,), _ = await play([BUSY], turns=1)
    assert outcome.error == "HTTP 429"


async def test_an_interrupt_keeps_the_turns_that_have_ended():
    outcomes = []
    ended = asyncio.Event()
    workload = Workload((Session(0, (TURN, Turn(10, 1, (1,), think_seconds=1000))),))
    async with endpoint([OK]) as (url, _):
        load = asyncio.create_task(replay(workload, url, "m", outcomes.append, on_end=ended.set))
        await ended.wait()
        load.cancel()
        with suppress(asyncio.CancelledError):
            await load
    assert [outcome.served for outcome in outcomes] == [True]


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"retry-after-ms": "soon", "retry-after": "2"}, 2),
        (429, {"retry-after": "inf"}, math.inf),
        (429, {"retry-after": "nan"}, 0),
        (429, {"retry-after": "Fri, 01 Jan 99999 00:00:00 GMT"}, 0),
        (502, {"retry-after": "-1"}, 0),
        (404, {"retry-after": "1"}, None),
        (404, {"x-should-retry": "true"}, 0),
        (503, {"x-should-retry": "false"}, None),
    ],
)
def test_the_wait_that_a_response_asks_for(status, headers, seconds):
    assert read_retry_after(status, headers) == seconds


def test_retry_after_may_be_a_date():
    headers = {"retry-after": formatdate(time.time() + 10_000, usegmt=True)}
    assert read_retry_after(429, headers) == pytest.approx(10_000, rel=0.1)
