"""A prefix's copy, as its two workers see it, and what each failure of it costs."""

import asyncio

import pytest

from kvrouter.fleet import monitor
from kvrouter.http.upstream import Pool
from tests.support.copying import any_role_router, set_entry
from tests.support.stage import COMPLETIONS, ids, until

PREFIX = ids(320)
PROMPT = ids(400)
ADDRESS = {"remote_engine_id": "e", "remote_host": "127.0.0.1", "remote_port": 1}
HANDLE = {**ADDRESS, "remote_block_ids": [[1]]}
COPIES = "kvrouter_worker_prefix_copies_total"


def is_copy(exchange):
    return exchange.json.get("max_tokens") == 1


def params(exchange):
    return exchange.json.get("kv_transfer_params")


def engine(cached=320, handle=HANDLE):
    async def script(exchange):
        tokens = 1 if is_copy(exchange) else 9
        usage = {"completion_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
        choices = [{"text": "x", "finish_reason": "length"}]
        exchange.reply({"choices": choices, "usage": usage, "kv_transfer_params": handle})

    return script


def on_copy(script):
    return lambda exchange: (script if is_copy(exchange) else engine())(exchange)


def hit(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


async def pair(stage, **flags):
    """The source has the prefix."""
    source, target = await stage.workers(2, engine())
    router = await any_role_router(stage, source, target, **flags)
    await router.complete(PREFIX)
    source.requests.clear()
    return router, source, target


async def test_the_legs_carry_the_prefix_and_the_client_sees_no_split(stage):
    router, source, target = await pair(stage)
    model = router.workers[0].ledger.latency.model
    model.mean_output_tokens = 9.0
    reply = await router.complete(PROMPT, max_tokens=9)
    (sent,) = source.requests
    read, answered = target.requests
    assert sent.json["prompt"] == read.json["prompt"] == PROMPT[:321]
    assert (params(sent)["do_remote_decode"], params(read)) == (True, HANDLE)
    assert answered.json == {"model": "m", "prompt": PROMPT, "max_tokens": 9}
    assert (reply.headers["x-kvrouter-worker"], "x-kvrouter-prefiller" in reply.headers) == (
        target.url,
        False,
    )
    record = await router.get(f"{router.operator_url}/admin/requests/{reply.headers['x-request-id']}")
    assert (record.json()["prefiller"], record.json()["output_tokens"]) == ("", 9)
    assert await router.metric(COPIES, worker=target.url) == 1
    assert await router.metric("kvrouter_worker_transfers_total") == 0
    assert model.mean_output_tokens == 9
    assert router.idle()


@pytest.mark.parametrize("stated", [0, 64])
async def test_the_clients_hit_is_what_the_source_really_had(stage, stated):
    router, source, _ = await pair(stage)
    source.script = engine(stated)
    assert hit(await router.complete(PROMPT)) == stated


async def test_a_prefix_that_the_target_computes_is_no_hit_and_no_transfers_time(stage):
    router, source, target = await pair(stage)
    source.script = engine(handle=None)
    target.script = on_copy(engine(16))
    transfer = router.workers[0].ledger.latency.model.transfer
    learned = list(transfer.coefficients)
    assert hit(await router.complete(PROMPT)) == 16
    assert transfer.coefficients == learned


async def test_an_adapter_and_a_tenants_salt_are_kept(stage):
    source, target = await stage.workers(2, engine())
    for worker in (source, target):
        worker.models.append({"id": "lora", "root": "/lora", "parent": "m"})
    keys = [{"key": name, "tenant": name} for name in "ab"]
    router = await any_role_router(stage, source, target, client_keys=keys)

    async def ask(tenant, prompt, model="lora", salt="s"):
        body = {"model": model, "prompt": prompt, "cache_salt": salt}
        await router.post(COMPLETIONS, json=body, headers={"authorization": f"Bearer {tenant}"})

    await ask("a", PREFIX)
    await ask("b", PROMPT)
    await ask("a", PROMPT, model="m")
    await ask("a", PROMPT, salt="other")
    assert not target.requests
    await ask("a", PROMPT)
    legs = [source.requests[-1], *target.requests]
    salt = source.requests[0].json["cache_salt"]
    assert [(seen.json["model"], seen.json["cache_salt"]) for seen in legs] == [("lora", salt)] * 3
    assert salt != "s"


async def test_with_a_shared_store_no_leg_has_parameters(stage):
    router, source, target = await pair(stage, kv_connector="shared_store")
    await router.complete(PROMPT)
    legs = source.requests + target.requests
    assert [(len(seen.json["prompt"]), params(seen)) for seen in legs] == [
        (321, None),
        (321, None),
        (400, None),
    ]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("connector", ["nixl_push", "mooncake"])
async def test_a_copys_legs_run_side_by_side(stage, connector, fails):
    async def sends(exchange):
        await until(lambda: target.requests)
        await (refuses(500) if fails else engine())(exchange)

    async def directory(exchange):
        exchange.reply({"0": {"engine_id": "e"}})

    router, source, target = await pair(stage, kv_connector=connector)
    if connector == "mooncake":
        await set_entry(router, source, bootstrap_port=(await stage.worker(directory)).port)
    else:
        router.workers[0].transfers.coordinates.update(ADDRESS)
    source.script = on_copy(sends)
    if fails:
        target.script = on_copy(lambda exchange: exchange.stall())
    assert hit(await router.complete(PROMPT)) == 320
    read = target.requests[0]
    assert (params(read)["do_remote_prefill"], params(read)["remote_engine_id"]) == (True, "e")
    await until(lambda: read.aborted == fails)
    assert (await router.metric(COPIES), router.idle()) == (not fails, True)


def refuses(status):
    async def script(exchange):
        exchange.reply({"error": {"message": "no"}}, status)

    return script


async def drops(exchange):
    exchange.drop()


async def garbles(exchange):
    exchange.reply(b"<html>")


FAULTS = {"400": refuses(400), "500": refuses(500), "503": refuses(503), "drop": drops, "garbage": garbles}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("failing", [0, 1], ids=["source", "target"])
async def test_a_failed_copy_costs_the_request_nothing(stage, failing, fault):
    router, *workers = await pair(stage)
    workers[failing].script = on_copy(FAULTS[fault])
    while router.inner.dispatcher.retries.budget.try_spend():
        pass
    assert (await router.complete(PROMPT)).status_code == 200
    assert sum(worker.counters.legs["decode"] for worker in router.workers) == 1
    assert [(worker.healthy, worker.outlier.consecutive_failures) for worker in router.workers] == [
        (True, 0)
    ] * 2
    assert (await router.metric(COPIES), await router.metric("kvrouter_retries_total")) == (0, 0)
    assert router.idle()


@pytest.mark.parametrize("when", ["before", "in its leg"])
@pytest.mark.parametrize("dying", [0, 1], ids=["source", "target"])
async def test_the_survivor_serves_the_request(stage, dying, when):
    router, *workers = await pair(stage)
    victim = workers[dying]
    victim.script = lambda exchange: victim.stop()
    if when == "before":
        await victim.stop()
    reply = await router.complete(PROMPT)
    assert (reply.status_code, reply.headers["x-kvrouter-worker"]) == (200, workers[1 - dying].url)
    assert (router.workers[1 - dying].healthy, router.idle()) == (True, True)


async def test_a_source_whose_engine_dies_while_it_is_read_frees_the_target(stage, monkeypatch):
    monkeypatch.setattr(monitor, "SCRAPES_PER_PROBE", 1)

    async def waits(exchange):
        source.health = 503
        await exchange.stall()

    router, source, target = await pair(stage)
    target.script = on_copy(waits)
    assert (await router.complete(PROMPT)).headers["x-kvrouter-worker"] == target.url
    assert not router.workers[1].outlier.is_cooling_down(0)
    assert not router.workers[1].transfers.sources


@pytest.mark.parametrize("stalling", [0, 1], ids=["source", "target"])
async def test_a_client_that_leaves_aborts_the_leg(stage, stalling):
    router, *workers = await pair(stage)
    workers[stalling].script = lambda exchange: exchange.stall()
    request = asyncio.create_task(router.complete(PROMPT))
    await until(lambda: workers[stalling].requests)
    request.cancel()
    await until(lambda: workers[stalling].requests[0].aborted)
    assert (router.idle(), router.workers[0].pinned_tokens, router.credit(PROMPT)) == (True, 0, [320, 0])


async def test_a_client_that_leaves_between_the_legs_leaves_no_pins(stage, monkeypatch):
    router, _, target = await pair(stage)
    connecting = asyncio.Event()
    acquire = Pool.acquire

    async def slow_to_connect(pool, *, fresh=False):
        if pool is router.inner._pools[router.workers[1]] and not connecting.is_set():
            connecting.set()
            await asyncio.Future()
        return await acquire(pool, fresh=fresh)

    monkeypatch.setattr(Pool, "acquire", slow_to_connect)
    request = asyncio.create_task(router.complete(PROMPT))
    await connecting.wait()
    request.cancel()
    await until(lambda: target.requests)
    assert (params(target.requests[0]), target.requests[0].json["prompt"]) == (HANDLE, PROMPT[:321])
    assert router.idle()


async def test_another_replica_mirrors_the_read_and_its_pins(stage, redis):
    read = asyncio.Event()

    async def reads(exchange):
        await read.wait()
        await engine()(exchange)

    router, source, target = await pair(stage, redis_url=redis.url)
    other = await stage.router(source, target, redis_url=redis.url)
    target.script = on_copy(reads)
    request = asyncio.create_task(router.complete(PROMPT))

    def mirrored():
        return [[(flight.leg, flight.prompt_tokens) for flight in worker.flights] for worker in other.workers]

    await until(lambda: mirrored() == [[], [("decode", 321)]])
    assert other.workers[0].pinned_tokens == 321
    read.set()
    await request
    await until(other.idle)
    assert other.workers[0].pinned_tokens == 0


async def sharing_pair(stage):
    """Colocated workers that share their CPU tiers. The one that has the prefix drains."""
    source, target = await stage.workers(2, engine())
    router = await stage.router(source)
    await router.complete(PREFIX)
    source.requests.clear()
    admin = f"{router.operator_url}/admin/workers"
    await router.post(admin, json={"url": target.url, "p2p_port": 5711})
    await router.reaches(2, "kvrouter_worker_up")
    await router.post(admin, json={"url": source.url, "p2p_port": 5710, "draining": True})
    # So slow a model that a copy pays.
    router.workers[0].ledger.latency.model.compute.scale([1], 1000)
    return router, source, target


async def test_a_peers_tier_is_loaded_in_one_call_that_spares_the_peer(stage):
    router, source, target = await sharing_pair(stage)
    target.script = on_copy(engine(304))
    assert hit(await router.complete(PROMPT, max_tokens=9)) == 304
    load, answered = target.requests
    assert load.json["prompt"] == PROMPT[:321] and not source.requests
    peer = params(load)["remote_kv_source"]
    assert (peer["remote_host"], peer["remote_port"]) == ("127.0.0.1", 5710) and peer["kv_request_id"]
    assert answered.json == {"model": "m", "prompt": PROMPT, "max_tokens": 9}
    assert await router.metric(COPIES, worker=target.url) == 1
    assert router.idle()


@pytest.mark.parametrize("status", [400, 500])
async def test_a_load_from_a_peers_tier_that_fails_costs_the_client_nothing(stage, status):
    async def fails(exchange):
        exchange.reply({"error": {"message": "no"}}, status=status)

    router, _, target = await sharing_pair(stage)
    target.script = on_copy(fails)
    assert (await router.complete(PROMPT, max_tokens=9)).status_code == 200
    assert [is_copy(each) for each in target.requests] == [True, False]
    assert await router.metric(COPIES) == 0
