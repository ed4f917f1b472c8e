import asyncio
import json
from dataclasses import replace

import httpx
import msgspec
import openai
import pytest
import zmq
import zmq.asyncio
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from kvrouter_loadtest.bench.client import stream_request
from kvrouter_loadtest.emulator import MODEL_NAME, emulated_fleet
from kvrouter_loadtest.engine import EngineConfig, SpeculativeConfig
from kvrouter_loadtest.workloads.vocabulary import to_text
from kvrouter_loadtest.workloads.workload import filler

CONFIG = EngineConfig(block_size=16, cache_tokens=65536)
PROMPT = list(range(1000, 1100))
PREFILL_LEG = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}


@pytest.fixture
async def fleet():
    async with emulated_fleet(2, CONFIG, speed=10) as fleet:
        yield fleet


@pytest.fixture
async def http():
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=30) as client:
        yield client


@pytest.fixture
async def client(fleet):
    http_client = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(
        base_url=f"{fleet.urls[0]}/v1", api_key="-", http_client=http_client
    ) as client:
        yield client


@pytest.fixture
def context():
    context = zmq.asyncio.Context()
    yield context
    context.destroy(linger=0)


async def complete(http, url, **fields):
    return await http.post(f"{url}/v1/completions", json={"prompt": PROMPT, **fields})


async def metric(http, url, name, **labels):
    families = text_string_to_metric_families((await http.get(f"{url}/metrics")).text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    (value,) = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
    return value


async def eventually(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


async def test_a_chats_next_turn_hits_the_answer_too(client):
    messages = [{"role": "user", "content": to_text(filler(1, 100))}]
    stream = await client.chat.completions.create(
        model=MODEL_NAME,
        messages=messages,
        max_tokens=40,
        stream=True,
        stream_options={"include_usage": True},
    )
    role, *tokens, last = [chunk async for chunk in stream]
    assert role.choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in tokens] == [None] * 39 + ["length"]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 105, 40)

    answer = "".join(chunk.choices[0].delta.content for chunk in tokens)
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Pourquoi ça ?"}]
    reply = await client.chat.completions.create(model=MODEL_NAME, messages=messages)
    assert (reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].finish_reason) == (144, "stop")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_every_prompt_of_a_batch_gets_n_choices(client):
    request = {"model": MODEL_NAME, "prompt": ["baba", "baba bebe"], "n": 2, "max_tokens": 3}
    reply = await client.completions.create(**request)
    texts = [""] * 4
    async for chunk in await client.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in reply.choices] and len(set(texts)) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 12)


async def test_text_and_its_token_ids_are_one_prompt(fleet, http):
    url, text = fleet.urls[0], "Words that the tokenizer has never seen."
    ids = (await http.post(f"{url}/tokenize", json={"prompt": text})).json()["tokens"]
    first = (await complete(http, url, prompt=text, return_token_ids=True)).json()["choices"][0]
    second = (await complete(http, url, prompt=ids)).json()
    salted = (await complete(http, url, prompt=ids, cache_salt="s")).json()
    assert (first["prompt_token_ids"], first["text"]) == (ids, second["choices"][0]["text"])
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (second, salted)] == [32, 0]


async def test_rendering_gives_the_ids_that_are_served(fleet, http):
    url = fleet.urls[0]
    chat = {"messages": [{"role": "user", "content": "baba"}], "return_token_ids": True}
    served = (await http.post(f"{url}/v1/chat/completions", json=chat)).json()["prompt_token_ids"]
    assert (await http.post(f"{url}/v1/chat/completions/render", json=chat)).json() == {"token_ids": served}
    rendered = await http.post(f"{url}/v1/completions/render", json={"prompt": ["baba", "babe baba"]})
    assert rendered.json() == [{"token_ids": [1000]}, {"token_ids": [1001, 1000]}]


async def test_decoded_ids_encode_to_the_same_ids(fleet, http):
    async def encode(text):
        return (await http.post(f"{fleet.urls[0]}/tokenize", json={"prompt": text})).json()["tokens"]

    ids = await encode("baba bebe Pourquoi babe ça")
    tokenizer = Tokenizer.from_file(f"{fleet.tokenizer_folder}/tokenizer.json")
    # From version 1.0, only a compiled one decodes.
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    assert await encode(tokenizer.decode(ids)) == ids


async def test_errors_have_vllms_shape(fleet, http):
    invalid = [
        {"prompt": ""},
        {"prompt": " "},
        {"prompt": [1, "a"]},
        {"prompt": [[-1]]},
        {"max_tokens": 0},
        {"max_tokens": 65536},
        {"max_tokens": 9, "max_completion_tokens": 1, "min_tokens": 2},
        {"stream_options": {"include_usage": True}},
    ]
    url = fleet.urls[0]
    replies = [await complete(http, url, **fields) for fields in invalid]
    for body in (b"{", b"{}", b'{"messages": [{}]}'):
        replies.append(await http.post(f"{url}/v1/chat/completions", content=body))
    replies.append(await complete(http, url, model="other"))
    assert [reply.status_code for reply in replies] == [400] * 11 + [404]
    assert all(reply.json()["error"].keys() == {"message", "type", "param", "code"} for reply in replies)


async def test_a_worker_describes_itself(fleet, http):
    url = fleet.urls[0]
    (model,) = (await http.get(f"{url}/v1/models")).json()["data"]
    assert (model["id"], model["root"], model["max_model_len"]) == (MODEL_NAME, fleet.tokenizer_folder, 65536)
    assert (await http.get(f"{url}/health")).status_code == 200
    assert "emulated" in (await http.get(f"{url}/version")).json()["version"]
    assert await metric(http, url, "vllm:cache_config_info", block_size="16", num_gpu_blocks="4096") == 1
    assert await metric(http, url, "process_start_time_seconds") > 0
    await complete(http, url, max_tokens=5)
    assert await metric(http, url, "vllm:inter_token_latency_seconds_count", model_name=MODEL_NAME) == 4


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_aborts_its_request(fleet, http, stream):
    url, engine = fleet.urls[0], fleet.workers[0].engine
    request = asyncio.create_task(complete(http, url, max_tokens=60000, stream=stream))
    await eventually(lambda: engine.num_running)
    assert await metric(http, url, "vllm:num_requests_running") == 1
    request.cancel()
    await eventually(lambda: not engine.num_running)
    assert await metric(http, url, "vllm:kv_cache_usage_perc") == 0
    assert await metric(http, url, "vllm:generation_tokens_total") < 60000


async def test_a_stopped_worker_cuts_its_streams(fleet, http):
    request = asyncio.create_task(complete(http, fleet.urls[0], max_tokens=60000, stream=True))
    await eventually(lambda: fleet.workers[0].engine.num_running)
    await fleet.workers[0].stop()
    with pytest.raises(httpx.TransportError):
        await request
    assert (await complete(http, fleet.urls[1])).status_code == 200


async def test_a_split_request_moves_its_kv_once(fleet, http):
    prefiller, decoder = fleet.urls
    alone = (await complete(http, prefiller)).json()
    handle = (await complete(http, prefiller, **PREFILL_LEG)).json()["kv_transfer_params"]
    assert await metric(http, prefiller, "vllm:kv_cache_usage_perc") > 0

    split = (await complete(http, decoder, kv_transfer_params=handle)).json()
    assert (split["choices"], split["usage"]["prompt_tokens_details"]) == (
        alone["choices"],
        {"cached_tokens": 96},
    )
    by_source = "vllm:prompt_tokens_by_source_total"
    assert await metric(http, decoder, by_source, source="local_compute") == 0
    assert await metric(http, decoder, by_source, source="external_kv_transfer") == 100
    assert await metric(http, prefiller, "vllm:kv_cache_usage_perc") == 0

    assert (await complete(http, decoder, kv_transfer_params=handle)).status_code == 500
    stream = await complete(http, decoder, kv_transfer_params=handle, stream=True)
    error, done = [line.removeprefix("data: ") for line in stream.text.splitlines() if line]
    assert (stream.status_code, json.loads(error)["error"]["code"], done) == (200, 500, "[DONE]")


@pytest.mark.parametrize(
    ("fields", "status", "released"),
    [({"model": "other"}, 404, True), ({"prompt": [1]}, 500, True), ({"max_tokens": "x"}, 400, False)],
)
async def test_a_rejection_releases_the_pin_unless_the_schema_failed(http, fields, status, released):
    async with emulated_fleet(2, CONFIG, events=None) as fleet:
        handle = (await complete(http, fleet.urls[0], **PREFILL_LEG)).json()["kv_transfer_params"]
        reply = await complete(http, fleet.urls[1], kv_transfer_params=handle, **fields)
        assert (reply.status_code, fleet.workers[0].engine.kv_usage == 0) == (status, released)


@pytest.mark.parametrize("encoding", ["map", "array"])
async def test_events_are_replayed_from_a_sequence_number(http, context, encoding):
    async with emulated_fleet(1, CONFIG, events=encoding) as fleet:
        (url,) = fleet.urls
        for salt in ("a", "b"):
            await complete(http, url, max_tokens=1, cache_salt=salt)
        dealer = context.socket(zmq.DEALER)
        dealer.connect((await http.get(f"{url}/kv_event_sources")).json()["0"]["replay_endpoint"])
        await dealer.send_multipart([b"", (1).to_bytes(8)])
        batch, end = await dealer.recv_multipart(), await dealer.recv_multipart()

    topic = [b""] if encoding == "map" else []
    assert (batch[:-1], end) == ([b"", *topic, (1).to_bytes(8)], [b"", *topic, b"\xff" * 8, b""])
    _, (event,), _ = msgspec.msgpack.decode(batch[-1])
    fields = ("type", "token_ids", "extra_keys") if encoding == "map" else (0, 3, 8)
    assert [event[field] for field in fields] == ["BlockStored", PROMPT[:96], [["b"]] + [None] * 5]


async def test_events_are_published(http, context):
    async with emulated_fleet(1, EngineConfig(block_size=16, cache_tokens=112), replay=False) as fleet:
        (url,) = fleet.urls
        source = (await http.get(f"{url}/kv_event_sources")).json()["0"]
        subscriber = context.socket(zmq.SUB)
        subscriber.subscribe(b"")
        subscriber.connect(source["endpoint"])
        sent = 0
        # A new subscriber misses what is published while it connects.
        while sent < 2 or not await subscriber.poll(10):
            await complete(http, url, max_tokens=1, cache_salt=str(sent))
            sent += 1
        seq = None
        while seq != (sent - 1).to_bytes(8):
            _, seq, payload = await subscriber.recv_multipart()
        subscriber.close()
    assert [event["type"] for event in msgspec.msgpack.decode(payload)[1]] == ["BlockRemoved", "BlockStored"]
    assert source["replay_endpoint"] is None


async def test_speculation_changes_the_events_and_not_the_answer(fleet):
    config = replace(CONFIG, speculative_config=SpeculativeConfig(4, synthetic_acceptance_length=3))
    body = {"prompt": PROMPT, "max_tokens": 30}
    _, plain_text = await stream_request(f"{fleet.urls[0]}/v1/completions", body, 0)
    async with emulated_fleet(1, config, speed=10) as speculating:
        outcome, text = await stream_request(f"{speculating.urls[0]}/v1/completions", body, 0)
    assert (text, outcome.output_tokens, len(outcome.token_times)) == (plain_text, 30, 11)


async def test_min_tokens_is_checked_against_the_effective_limit(fleet, http):
    refused = await complete(http, fleet.urls[0], min_tokens=17)
    message = "min_tokens must be less than or equal to max_tokens=16, got 17."
    assert (refused.status_code, refused.json()["error"]["message"]) == (400, message)
    url, messages = f"{fleet.urls[0]}/v1/chat/completions", [{"role": "user", "content": "baba"}]
    assert (await http.post(url, json={"messages": messages, "min_tokens": 65536})).status_code == 400
    served = await http.post(url, json={"messages": messages, "min_tokens": 40})
    assert served.json()["usage"]["completion_tokens"] == 40


@pytest.mark.parametrize("include_usage", [False, True])
async def test_only_a_streams_last_chunk_has_the_fingerprint(fleet, http, include_usage):
    options = {"include_usage": include_usage}
    reply = await complete(http, fleet.urls[0], max_tokens=3, stream=True, stream_options=options)
    *earlier, last = [json.loads(event[6:]) for event in reply.text.split("\n\n")[:-2]]
    assert last["system_fingerprint"] and bool(last["choices"]) != include_usage
    assert earlier and not any("system_fingerprint" in chunk for chunk in earlier)
