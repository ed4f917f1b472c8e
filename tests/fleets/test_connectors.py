"""What each connector says on each leg, and what happens when a leg or a transfer fails."""

import asyncio

import pytest

from tests.faults.test_workers import fails_after_200
from tests.support.scripted import DONE, answer, token
from tests.support.stage import CHAT, chat, until

ADDRESS = {"remote_engine_id": "e", "remote_host": "h", "remote_port": 5600, "tp_size": 1}


def params(exchange):
    return exchange.json.get("kv_transfer_params")


async def mooncake(stage, serve, prefills, decodes):
    async def bootstrap(exchange):
        exchange.reply({"0": {"engine_id": "e0", "worker_addr": {}}})

    prefiller, decoder, directory = [await stage.worker(script) for script in (prefills, decodes, bootstrap)]
    legs = "--prefill", prefiller.url, directory.port, "--decode", decoder.url
    router = await serve([], *legs, "--vllm-pd-disaggregation", "--kv-connector", "mooncake")
    return router, prefiller, decoder, directory


async def test_mooncakes_legs_run_side_by_side(stage, serve):
    async def prefills(exchange):
        await until(lambda: len(decoder.requests) == len(prefiller.requests))
        exchange.reply({})

    async def decodes(exchange):
        exchange.stream(token("error"), DONE)

    router, prefiller, decoder, directory = await mooncake(stage, serve, prefills, decodes)
    for _ in range(2):
        assert (await router.post(CHAT, json=chat(stream=True))).content == token("error") + DONE
    assert not any(seen.reader.at_eof() for seen in prefiller.requests)
    first, second = prefiller.requests[1], decoder.requests[1]
    name = {"transfer_id": first.headers["x-request-id"]}
    assert (params(first), first.json["max_tokens"]) == (
        {"do_remote_decode": True, "do_remote_prefill": False, **name},
        1,
    )
    source = {"remote_bootstrap_addr": directory.url, "remote_engine_id": "e0"}
    assert params(second) == {"do_remote_prefill": True, "do_remote_decode": False, **name, **source}
    assert [seen.target for seen in directory.requests] == ["/query"]


@pytest.mark.parametrize("failing", ["prefill", "decode"])
async def test_the_failure_of_a_concurrent_leg_cancels_the_other(stage, serve, failing):
    async def script(exchange):
        if not params(exchange):
            await answer(exchange)
        elif params(exchange)["do_remote_decode"] == (failing == "prefill"):
            await until(lambda: prefiller.requests and decoder.requests)
            await fails_after_200(exchange)
        else:
            await exchange.stall()

    router, prefiller, decoder, _ = await mooncake(stage, serve, script, script)
    assert (await router.post(CHAT, json=chat(stream=True))).content == token() + DONE
    await until(lambda: (decoder if failing == "prefill" else prefiller).requests[0].aborted)
    assert await router.metric("kvrouter_worker_in_flight_requests") == 0
    assert "Traceback" not in router.log


async def test_without_its_bootstrap_server_a_request_runs_unsplit(stage, serve):
    router, prefiller, decoder, directory = await mooncake(stage, serve, answer, answer)
    await directory.stop()
    assert (await router.post(CHAT, json=chat())).status_code == 200
    assert (prefiller.requests, [params(seen) for seen in decoder.requests]) == ([], [None])


async def test_nixl_push_learns_the_prefillers_address_and_then_runs_side_by_side(stage):
    async def prefills(exchange):
        await until(lambda: len(prefiller.requests) == 1 or len(decoder.requests) == 2)
        exchange.reply({"kv_transfer_params": {**ADDRESS, "remote_block_ids": [[1]]}})

    prefiller, decoder = await stage.worker(prefills), await stage.worker()
    router = await stage.router(prefill=[prefiller], decode=[decoder], kv_connector="nixl_push")
    for _ in range(2):
        assert (await router.post(CHAT, json=chat())).status_code == 200
    (request_id,) = {worker.requests[1].headers["x-request-id"] for worker in (prefiller, decoder)}
    flags = {"do_remote_prefill": True, "do_remote_decode": False, "remote_request_id": request_id}
    assert [params(seen) for seen in decoder.requests] == [
        {**ADDRESS, "remote_block_ids": [[1]]},
        flags | ADDRESS,
    ]


async def test_with_a_shared_store_the_decoder_gets_the_clients_own_bytes(stage):
    prefiller, decoder = await stage.workers(2)
    router = await stage.router(prefill=[prefiller], decode=[decoder], kv_connector="shared_store")
    await router.post(CHAT, content=(body := b'{"messages": [], "max_tokens": 9}'))
    assert prefiller.requests[0].json == {"messages": [], "max_tokens": 1, "stream": False}
    assert decoder.requests[0].body == body


async def test_a_connector_plugs_in_by_entry_point(stage, serve, install):
    source = """
from kvrouter import Connector
class Own(Connector):
    def decode_params(self, transfer, returned):
        return {"source": transfer.prefiller_url}
"""
    install("connectors", "own", "Own", source)
    prefiller, decoder = await stage.workers(2)
    legs = "--prefill", prefiller.url, "--decode", decoder.url, "--vllm-pd-disaggregation"
    await (await serve([], *legs, "--kv-connector", "own")).post(CHAT, json=chat())
    assert params(decoder.requests[0]) == {"source": prefiller.url}


@pytest.mark.parametrize("policy", ["goodput", "round_robin"])
async def test_a_rolling_upgrade_marks_pairs_and_loses_no_request_or_worker(stage, serve, policy):
    def of_version(version):
        async def script(exchange):
            given = params(exchange) or {}
            if given.get("do_remote_decode"):
                return exchange.reply({"kv_transfer_params": {"version": version}})
            return await (answer if given.get("version", version) == version else fails_after_200)(exchange)

        return script

    workers = [await stage.worker(of_version(version)) for version in (1, 2, 2, 1)]
    legs = "--prefill", workers[0].url, workers[1].url, "--decode", workers[2].url, workers[3].url
    router = await serve([], *legs, "--vllm-pd-disaggregation", "--policy", policy)
    for batch in range(5):
        replies = await asyncio.gather(
            *(router.post(CHAT, json=chat(f"{batch} {n}", stream=True)) for n in range(8))
        )
        assert {reply.content for reply in replies} == {token() + DONE}
    assert await router.metric("kvrouter_worker_barred_prefillers") >= 1 and "are not paired" in router.log
    assert await router.metric("kvrouter_retries_total") <= 16
    assert (
        await router.metric("kvrouter_worker_up"),
        await router.metric("kvrouter_worker_ejections_total"),
    ) == (4, 0)
