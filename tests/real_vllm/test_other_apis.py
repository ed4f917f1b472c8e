"""Anthropic's and OpenAI's own clients, through the router, on /v1/messages and /v1/responses."""

import asyncio
from contextlib import closing, suppress
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest

from kvrouter.prompt.encoder import load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter.protocols.routes import ROUTES
from tests.prompt.models import body
from tests.proxy.test_agents_apis import TOKENS, SlicesOnce
from tests.real_vllm.test_routing import BLOCK, conversation, since, sources
from tests.real_vllm.workers import MODEL
from tests.support import clients
from tests.support.command import kvrouter


async def ask_messages(url, messages):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="-", max_retries=0) as client:
        options = {"model": MODEL, "max_tokens": 4, "extra_body": {"temperature": 0}}
        async with client.messages.stream(messages=messages, **options) as stream:
            return await stream.get_final_text()


async def ask_responses(url, messages):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        events = await client.responses.create(
            model=MODEL, input=messages, max_output_tokens=4, temperature=0, stream=True
        )
        return "".join([event.delta async for event in events if event.type == "response.output_text.delta"])


@pytest.mark.parametrize(("ask", "seed"), [(ask_messages, 41), (ask_responses, 42)])
async def test_it_is_split_and_then_finds_its_cache(vllm_pair, stage, ask, seed):
    prefiller, decoder = vllm_pair
    messages, router = conversation(seed, 150), await stage.router(prefill=[prefiller], decode=[decoder])
    before = [await sources(worker) for worker in vllm_pair]
    text = await ask(router.url, messages)
    tokens = router.workers[0].audit.prompt_tokens
    assert (await since(before[0], prefiller), await since(before[1], decoder)) == (
        [tokens, 0, 0],
        [0, 0, tokens],
    )
    assert text and await ask(router.url, messages) == text == await ask(decoder.url, messages)
    assert [worker.audit.predicted_tokens for worker in router.workers] == [BLOCK, BLOCK]


async def test_a_stored_response_is_found_through_another_replica(vllm_pair, stage):
    first, second = await stage.router(vllm_pair[1]), await stage.router(*vllm_pair, policy="round_robin")
    async with openai.AsyncOpenAI(base_url=f"{first.url}/v1", api_key="-", max_retries=0) as client:
        made = await client.responses.create(model=MODEL, input="Hi", max_output_tokens=2)
        other = client.with_options(base_url=f"{second.url}/v1")
        assert (await other.responses.retrieve(made.id)).output_text == made.output_text
        more = await other.responses.create(
            model=MODEL, input="Go on", previous_response_id=made.id, max_output_tokens=2
        )
    assert more.usage.input_tokens > made.usage.input_tokens
    assert [worker.counters.legs["whole"] for worker in second.workers] == [0, 2]


TEXT = {"type": "text", "text": "Use it."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CASES = {
    "/v1/messages": {
        "max_tokens": 1,
        "system": [{"type": "text", "text": "x-anthropic-billing-header: 1"}, TEXT, TEXT],
        "tools": [{"name": "weather", "description": "Gives it.", "input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": [TEXT, TEXT]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    TEXT,
                    {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}, TEXT],
            },
        ],
    },
    "/v1/responses": {
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "weather", "description": "Gives it.", "parameters": SCHEMA}],
        "input": [
            {"role": "developer", "content": "Really."},
            {"role": "user", "content": [{"type": "input_text", "text": "Oslo?"}]},
            {"role": "assistant", "content": "I will look."},
            {"type": "function_call", "call_id": "c", "name": "weather", "arguments": '{"city": "Oslo"}'},
            {"type": "function_call_output", "call_id": "c", "output": "Cold."},
        ],
    },
}


@pytest.mark.parametrize("path", CASES)
def test_its_tokens_are_vllms(vllm_pair, path):
    request = {"model": MODEL, **CASES[path]}
    rendered = httpx.post(f"{vllm_pair[1].url}{path}/render", json=request, trust_env=False, timeout=60)
    prompt = load_encoder(TokenizerSource(MODEL)).encode(ROUTES[path](body(request)))
    assert prompt.token_ids(prompt.exact) == rendered.raise_for_status().json()["token_ids"]


@pytest.mark.parametrize(("api", "seed"), [("chat", 43), ("messages", 44), ("responses", 45)])
async def test_with_the_workers_own_tokens_it_is_sliced_and_reports_its_true_hit(vllm_pair, stage, api, seed):
    text = conversation(seed, 450)[-1]["content"]
    router = await stage.router(vllm_pair[1], policy=SlicesOnce(2 * BLOCK), tokenizer="/no/tokenizer")
    before = await sources(vllm_pair[1])
    prompt_tokens, hit, _ = (await clients.ask(api, router.url, MODEL, text, 2, tools=True)).tokens
    assert (router.workers[0].counters.legs["prefill"], hit) == (1, 0)
    assert await since(before, vllm_pair[1]) == [prompt_tokens, 2 * BLOCK, 0]


@TOKENS
@pytest.mark.parametrize("api", clients.APIS)
async def test_a_stream_that_is_cut_goes_on_with_the_same_text(vllm_pair, stage, api, flags):
    options = {"tools": api != "completions", "stop": "no such words", "effort": "low"}
    question = "Go on with this story: The keeper of the lighthouse"
    whole = await clients.ask(api, vllm_pair[1].url, MODEL, question, 24, **options)
    cuts = [10]
    relays = [await cutting_relay(stage, vllm_pair[1].url, cuts) for _ in range(2)]
    router = await stage.router(*relays, **flags)
    resumed = await clients.ask(api, router.url, MODEL, question, 24, **options)
    assert await router.metric("kvrouter_broken_streams_total", outcome="resumed") == 1
    assert resumed.answer == whole.answer


async def cutting_relay(stage, url, cuts):
    """The worker under another address. While `cuts` has a number, a stream breaks after so many events."""

    async def copy(reader, writer):
        events = 0
        with suppress(ConnectionError), closing(writer):
            while data := await reader.read(1 << 16):
                # By the line, since one read can hold the whole rest of the stream.
                for line in data.splitlines(keepends=True):
                    writer.write(line)
                    events += line.count(b"data: {")
                    if cuts and events >= cuts[0] and line == b"\r\n":
                        cuts.pop()
                        return

    async def serve(reader, writer):
        upstream = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
        await asyncio.gather(copy(reader, upstream[1]), copy(upstream[0], writer))

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    stage.stack.callback(server.close)
    return SimpleNamespace(url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")


async def test_the_doctor_finds_nothing_wrong(vllm_pair):
    async with kvrouter("doctor", "--prefill", vllm_pair[0].url, "--decode", vllm_pair[1].url) as process:
        report = (await process.communicate())[0].decode()
    assert (process.returncode, report.splitlines()[-1]) == (0, "11 passed, 0 failed, 1 with a warning"), (
        report
    )
