"""The NIXL pull handshake, as the prefiller and the decoder see it."""

import asyncio
import json
from itertools import count

import pytest

from kvrouter.http.upstream import Pool
from tests.support.scripted import DONE, answer, event, token
from tests.support.stage import CHAT, COMPLETIONS, chat, until


def usage(cached):
    return {"prompt_tokens": 500, "prompt_tokens_details": {"cached_tokens": cached}}


def prefiller_script():
    handles = count(1)

    async def script(exchange):
        handle = b'{"remote_block_ids": [[%d]], "expiry":1.50e3}' % next(handles)
        exchange.reply(b'{"usage":%b,"kv_transfer_params":%b}' % (json.dumps(usage(32)).encode(), handle))

    return script


def handles(worker):
    return [seen.json.get("kv_transfer_params", {}).get("remote_block_ids") for seen in worker.requests]


async def split(stage, *decoder_scripts, **flags):
    prefiller = await stage.worker(prefiller_script())
    decoders = [await stage.worker(script) for script in decoder_scripts or [answer]]
    router = await stage.router(prefill=[prefiller], decode=decoders, policy="round_robin", **flags)
    return router, prefiller, *decoders


async def test_each_leg_gets_its_own_fields(stage):
    router, prefiller, decoder = await split(stage)
    body = chat(max_completion_tokens=40, min_tokens=9, stream=True, stream_options={"include_usage": True})
    sent = {**body, "kv_transfer_params": {"remote_host": "elsewhere.invalid"}}
    assert (await router.post(CHAT, json=sent)).content == token() + DONE
    (prefill,), (decode,) = prefiller.requests, decoder.requests
    nulls = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
    asks = {"do_remote_decode": True, "do_remote_prefill": False, **nulls}
    assert prefill.json == chat(max_tokens=1, max_completion_tokens=1, stream=False, kv_transfer_params=asks)
    assert decode.json == {**body, "kv_transfer_params": {"remote_block_ids": [[1]], "expiry": 1500}}
    assert decode.body.endswith(b'{"remote_block_ids": [[1]], "expiry":1.50e3}}')
    assert prefill.headers["x-request-id"] == decode.headers["x-request-id"]
    assert router.idle()


async def test_schemas_keep_their_order_and_bytes_on_every_path(stage):
    schema = b'{"properties": {"why":{}, "answer":{"default":1.0E2}, "basis":{}}}'
    tools = b'"tools":[{"function":{"parameters":%b}}]' % schema
    response_format = b'"response_format":{"json_schema":{"schema":%b}}' % schema
    router, prefiller, decoder = await split(stage)
    for choices in (1, 2):
        await router.post(CHAT, content=b'{"n":%d,%b,%b}' % (choices, tools, response_format))
    seen = prefiller.requests + decoder.requests
    assert [tools + b"," + response_format in exchange.body for exchange in seen] == [True] * 3


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 3},
        {"n": "3"},
        {"best_of": 2},
        {"use_beam_search": True},
        {"prompt": ["a", "b c"]},
        {"prompt": [[1], [2]]},
        {"prompt_logprobs": 0},
        {"echo": True, "logprobs": 1},
        {"max_tokens": 0},
        {"max_tokens": 2, "min_tokens": 3},
        {"stream_options": {"include_usage": True}},
    ],
)
async def test_what_cannot_be_split_safely_runs_on_one_worker(stage, fields):
    router, prefiller, decoder = await split(stage)
    body = {"model": "m", "prompt": "a", **fields}
    assert (await router.post(COMPLETIONS, json=body)).status_code == 200
    assert (prefiller.requests, [seen.json for seen in decoder.requests]) == ([], [body])


@pytest.mark.parametrize("prompt", ["a", ["a"], [1, 2], [[1, 2]]])
async def test_one_prompt_is_split_in_any_form(stage, prompt):
    router, _, decoder = await split(stage)
    await router.post(COMPLETIONS, content=json.dumps({"prompt": prompt, "n": 1, "echo": False}, indent=1))
    assert handles(decoder) == [[[1]]]


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_client_sees_the_prefillers_cached_tokens(stage, streamed):
    quoted = json.dumps(usage(500))
    asks_usage = {"stream": True, "stream_options": {"include_usage": True}}

    def reply(cached):
        return token(quoted) + event({"choices": [], "usage": usage(cached)}) + DONE

    async def script(exchange):
        if not streamed:
            return exchange.reply({"text": quoted, "usage": usage(500)})
        exchange.start_stream()
        for position in range(0, len(reply(500)), 7):
            exchange.write(reply(500)[position : position + 7])
            await asyncio.sleep(0.001)
        return exchange.write(b"")

    router, *_ = await split(stage, script)
    response = await router.post(CHAT, json=chat(**asks_usage if streamed else {}))
    assert response.content == (
        reply(32) if streamed else json.dumps({"text": quoted, "usage": usage(32)}).encode()
    )


async def test_a_rejected_prefill_is_the_answer_at_once(stage):
    async def rejects(exchange):
        exchange.reply(b'{"error":"too long"}', 400)

    router, prefiller, decoder = await split(stage, lambda exchange: exchange.stall())
    prefiller.script = rejects
    response = await router.post(CHAT, json=chat(stream=True))
    assert (response.status_code, response.content, decoder.requests) == (400, b'{"error":"too long"}', [])
    assert router.idle()


@pytest.mark.parametrize("warm_connection", [False, True])
async def test_a_handle_is_never_sent_twice(stage, warm_connection):
    async def dies(exchange):
        exchange.drop()

    router, _, first, second = await split(stage, answer, answer)
    for _ in range(2 if warm_connection else 0):
        await router.post(CHAT, json=chat())
    first.script = dies
    assert (await router.post(CHAT, json=chat())).status_code == 200
    sent = [handle[0][0] for handle in handles(first) + handles(second)]
    assert sorted(sent) == ([1, 2, 3, 4] if warm_connection else [1, 2])


async def test_blocks_are_released_when_their_decoder_cannot_be_reached(stage):
    router, _, unreachable, other = await split(stage, answer, answer)
    unreachable.stop_listening()
    assert (await router.post(CHAT, json=chat(max_tokens=50))).status_code == 200
    await until(lambda: len(other.requests) == 2)
    by_handle = {
        seen.json["kv_transfer_params"]["remote_block_ids"][0][0]: seen.json for seen in other.requests
    }
    assert (by_handle[1]["max_tokens"], by_handle[2]["max_tokens"]) == (1, 50)


async def test_blocks_are_released_when_the_client_leaves_between_the_legs(stage, monkeypatch):
    router, _, decoder = await split(stage)
    connecting, acquire = asyncio.Event(), Pool.acquire

    async def slow_to_connect(pool, *, fresh=False):
        if pool is router.inner._pools[router.workers[1]] and not connecting.is_set():
            connecting.set()
            await asyncio.Future()
        return await acquire(pool, fresh=fresh)

    monkeypatch.setattr(Pool, "acquire", slow_to_connect)
    request = asyncio.create_task(router.post(CHAT, json=chat(max_tokens=50, stream=True)))
    await connecting.wait()
    request.cancel()
    await until(lambda: decoder.requests)
    assert (handles(decoder), decoder.requests[0].json["max_tokens"]) == ([[[1]]], 1)
    assert router.idle()


async def test_a_client_that_leaves_during_prefill_aborts_it(stage):
    router, prefiller, decoder = await split(stage)
    prefiller.script = lambda exchange: exchange.stall()
    request = asyncio.create_task(router.post(CHAT, json=chat()))
    await until(lambda: prefiller.requests)
    request.cancel()
    await until(lambda: prefiller.requests[0].aborted)
    assert (decoder.requests, router.idle()) == ([], True)


@pytest.mark.parametrize("fault", ["down", "broken", "no handle"])
async def test_without_a_prefill_the_decoder_serves_alone(stage, fault):
    async def script(exchange):
        exchange.reply(b"<html>" if fault == "broken" else b'{"kv_transfer_params":null}')

    router, prefiller, decoder = await split(stage)
    prefiller.script = script
    if fault == "down":
        await prefiller.stop()
    assert (await router.post(CHAT, json=chat())).status_code == 200
    assert [seen.json for seen in decoder.requests] == [chat()]


async def test_colocated_workers_never_get_transfer_params(stage):
    colocated, prefiller, decoder = (
        await stage.worker(),
        await stage.worker(prefiller_script()),
        await stage.worker(),
    )
    router = await stage.router(
        colocated, prefill=[prefiller], decode=[decoder], policy="round_robin", vllm_pd_disaggregation=False
    )
    for _ in range(4):
        await router.post(CHAT, json=chat())
    assert (handles(colocated), handles(decoder)) == ([None, None], [[[1]], [[2]]])


async def test_stale_connections_to_a_decoder_cost_one_prefill_at_most(stage):
    async def script(exchange):
        if exchange.reused:
            return exchange.drop()
        await until(lambda: len(decoder.requests) >= 5)
        return exchange.reply({})

    router, prefiller, decoder = await split(stage, script)
    await asyncio.gather(*(router.post(CHAT, json=chat()) for _ in range(5)))
    assert (await router.post(CHAT, json=chat())).status_code == 200
    assert len(prefiller.requests) == 7


async def test_a_prefiller_answers_only_when_no_decoder_is_up(stage):
    async def busy(exchange):
        exchange.reply({}, 503)

    router, prefiller, decoder = await split(stage, busy)
    assert (await router.post(CHAT, json=chat(n=2))).status_code == 503
    await decoder.stop()
    assert (await router.post(CHAT, json=chat(n=2))).status_code == 200
    assert len(prefiller.requests) == 1
