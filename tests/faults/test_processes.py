"""Workers as processes that are killed or frozen, behind a router process with a real Redis."""

import asyncio

import openai
import pytest

from kvrouter_loadtest.workloads.workload import WORD_IDS
from tests.support.answers import read_reply, request_and_answer, whole
from tests.support.processes import RouterProcess, WorkerProcess, started
from tests.support.stage import CHAT, COMPLETIONS

PROMPT = list(WORD_IDS[:300])


@pytest.fixture
async def fleet(stage, tmp_path, redis):
    workers = await started(*(WorkerProcess(stage.stack, tmp_path) for _ in range(2)))
    flags = "--redis-url", redis.url, "--stall-timeout-secs", 2, "--policy", "round_robin"
    return await RouterProcess(stage.stack, tmp_path, workers, *flags).start(), workers


async def read_with_a_fault(router, body, fault):
    async with router.http.stream("POST", CHAT if "messages" in body else COMPLETIONS, json=body) as response:
        data, chunks = b"", response.aiter_raw()
        while data.count(b"data:") < 5:
            data += await anext(chunks)
        await fault()
        return read_reply(data + b"".join([chunk async for chunk in chunks]))


@pytest.mark.parametrize("fate", ["killed", "frozen"])
async def test_no_request_is_lost_with_its_worker_and_the_worker_comes_back(fleet, fate):
    router, (victim, _) = fleet
    kinds = [{"stream": stream, "chat": chat} for stream in (True, False) for chat in (True, False)]
    # Long enough that a stream is still open when the last request has been placed.
    requests = [request_and_answer(PROMPT, 600, **kind) for kind in kinds for _ in range(2)]

    async def ask(body):
        return read_reply((await router.post(CHAT if "messages" in body else COMPLETIONS, json=body)).content)

    async def fault():
        for body, _, _ in requests[1:]:
            others.append(asyncio.create_task(ask(body)))
            await router.reaches(len(others) + 1, "kvrouter_worker_dispatches_total")
        await victim.kill() if fate == "killed" else victim.freeze()

    others = []
    first = await read_with_a_fault(router, requests[0][0], fault)
    assert [first, *await asyncio.gather(*others)] == [whole(text, length) for _, length, text in requests]
    assert await router.metric("kvrouter_broken_streams_total", outcome="resumed") >= 1
    assert await router.metric("kvrouter_worker_up") == 1
    assert await router.metric("kvrouter_worker_ejections_total") == (fate == "frozen")
    await victim.start() if fate == "killed" else victim.thaw()
    await router.reaches(2, "kvrouter_worker_up")
    assert await router.metric("kvrouter_worker_in_flight_requests") == 0
    assert "Traceback" not in router.log


async def test_a_stream_that_cannot_be_resumed_raises_in_the_openai_client(fleet):
    router, (victim, _) = fleet
    body, _, text = request_and_answer(PROMPT, 1000, stream=True, seed=1)
    read = ""
    async with openai.AsyncOpenAI(base_url=router.url + "/v1", api_key="-") as client:
        with pytest.raises(openai.APIError, match="cannot be resumed"):
            async for chunk in await client.chat.completions.create(**body):
                read += chunk.choices[0].delta.content
                await victim.kill()
    assert read and text.startswith(read)
    assert await router.metric("kvrouter_broken_streams_total", outcome="unresumable") == 1


async def test_sigterm_turns_ready_off_and_ends_what_outlasts_the_grace_with_an_error(stage, tmp_path, redis):
    worker = await WorkerProcess(stage.stack, tmp_path).start()
    flags = "--redis-url", redis.url, "--shutdown-grace-period-secs", 2
    router = await RouterProcess(stage.stack, tmp_path, [worker], *flags).start()

    async def fault():
        router.process.terminate()
        while (ready := await router.get(f"{router.operator_url}/ready")).status_code == 200:
            await asyncio.sleep(0.01)
        assert "shutting down" in ready.text

    body, _, text = request_and_answer(PROMPT, 20_000, stream=True)
    read = await read_with_a_fault(router, body, fault)
    assert (read.error["code"], read.done, text.startswith(read.text)) == (503, False, True)
    assert await router.process.wait() == 0
    assert "Traceback" not in router.log
    assert not redis.client.keys("*:writer")
