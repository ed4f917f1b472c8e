"""Token counts, and what a client gets, against vLLM's own replies."""

import asyncio
import re

import httpx
import pytest

from tests.proxy.test_answers import last_record
from tests.real_vllm.conftest import PREFILLER_CAP
from tests.real_vllm.workers import MODEL
from tests.support.answers import read_reply
from tests.support.replies import APIS
from tests.support.stage import CHAT

TOKENS = 13
ASK = [{"role": "user", "content": "Write a long story about a river."}]
REQUESTS = {
    "/v1/chat/completions": {"messages": ASK, "max_tokens": TOKENS},
    "/v1/completions": {"prompt": "Once upon a time, by a long river,", "max_tokens": TOKENS},
    "/v1/messages": {"messages": ASK, "max_tokens": TOKENS},
    "/v1/responses": {"input": ASK, "max_output_tokens": TOKENS},
}


def without_ids(reply):
    return re.sub(rb'"(id|item_id|created|created_at|completed_at)": ?("[^"]*"|\d+)', b"", reply)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("path", REQUESTS)
async def test_the_count_is_the_workers_and_the_client_gets_the_workers_bytes(
    vllm_pair, stage, path, streamed
):
    """That worker sends several tokens in an event."""
    worker = vllm_pair[0]
    router = await stage.router(worker)
    body = {"model": MODEL, "temperature": 0, "stream": streamed, **REQUESTS[path]}
    reply = await router.post(path, json=body)
    assert (await last_record(router))["output_tokens"] == TOKENS
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        direct = await http.post(worker.url + path, json=body)
    assert without_ids(reply.content) == without_ids(direct.content)
    if streamed and path == CHAT:
        assert reply.text.count("data:") < TOKENS and "system_fingerprint" in reply.text


@pytest.mark.parametrize("asked", [None, 1000])
async def test_a_resumed_answer_keeps_to_the_cap_in_the_workers_generation_config(vllm_pair, stage, asked):
    api = APIS["Chat"]

    async def dies(exchange):
        exchange.start_stream()
        exchange.write(b"".join(api.chunk(api.choice(word)) for word in ("Once", " upon", " a")))
        await asyncio.sleep(0.05)
        exchange.drop()

    first = await stage.worker(dies, models=[MODEL], root=MODEL)
    router = await stage.router(first, vllm_pair[0], policy="round_robin")
    body = {"model": MODEL, "messages": ASK, "temperature": 0, "max_tokens": asked, "stream": True}
    reply = await router.post(CHAT, json={**body, "stream_options": {"include_usage": True}})
    read = read_reply(reply.content)
    assert read.text.startswith("Once upon a") and read.finish_reasons == ["length"]
    assert read.usage[1] == PREFILLER_CAP == (await last_record(router))["output_tokens"]
