"""Workers that misbehave while their /health says 200, behind a router process with a real Redis."""

import asyncio

import pytest

from tests.proxy.test_failures import replies
from tests.support.scripted import DONE, answer, event, token
from tests.support.stage import CHAT, COMPLETIONS, chat, raw_post, until

ROLE = b'data: {"choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}\n\n'


def probes(worker):
    return [seen for seen in worker.requests if seen.target == COMPLETIONS]


async def fails_after_200(exchange):
    if not exchange.json.get("stream"):
        return exchange.reply({"error": {"code": 500}}, 500)
    exchange.start_stream()
    exchange.write(ROLE)
    await asyncio.sleep(0.02)
    exchange.write(event({"error": {"message": "engine dead", "code": 500}}) + DONE)
    return exchange.write(b"")


async def drains(exchange):
    aborted = b'{"choices":[{"index":0,"text":"","finish_reason":"abort"}]}'
    exchange.stream(ROLE, b"data: %b\n\n" % aborted, DONE) if exchange.json.get("stream") else exchange.reply(
        aborted
    )


async def hangs(exchange):
    await exchange.stall()


@pytest.mark.parametrize("fault", [fails_after_200, drains, hangs])
async def test_clients_notice_nothing_and_only_an_ejected_worker_is_probed(stage, serve, fault):
    sick, well = await stage.worker(fault), await stage.worker()
    sick.series["generation_tokens_total"] = 5
    # Only the fault that needs the watchdog gets one that is quick enough to matter.
    stall_seconds = 0.5 if fault is hangs else 600
    router = await serve([sick, well], "--policy", "round_robin", "--stall-timeout-secs", stall_seconds)

    async def ejected():
        probed = bool(probes(sick))  # read first, so that the ejection is known to have come before
        if await router.metric("kvrouter_worker_ejections_total"):
            return True
        assert not probed
        streamed, plain = await asyncio.gather(
            *(router.post(CHAT, json=chat(stream=s)) for s in (True, False))
        )
        assert (streamed.content, plain.json()) == (token() + DONE, {"choices": [{"text": "x"}]})
        return False

    await until(ejected, 60)
    await until(lambda: probes(sick))
    assert (await router.metric("kvrouter_worker_up"), probes(well)) == (1, [])
    assert f"{sick.url} is ejected" in router.log
    sick.script = answer
    await router.reaches(2, "kvrouter_worker_up")


async def test_a_sleeping_worker_is_out_until_it_wakes(stage, serve):
    sleeper, well = await stage.worker(hangs), await stage.worker()
    router = await serve([sleeper, well], "--policy", "round_robin")
    request = asyncio.create_task(router.post(CHAT, json=chat()))
    await until(lambda: sleeper.requests)
    sleeper.series['engine_sleep_state{sleep_state="awake"}'] = 0
    assert (await request).status_code == 200
    assert (await router.status())["workers"][0]["problem"] == "it is asleep"
    sleeper.series['engine_sleep_state{sleep_state="awake"}'] = 1
    await router.reaches(2, "kvrouter_worker_up")
    assert not probes(sleeper)


async def holds(exchange):
    """The test answers it later."""


async def test_a_slow_worker_gets_less(stage, serve):
    slow, fast = await stage.worker(holds), await stage.worker()
    router = await serve([slow, fast], "--stall-timeout-secs", 600)
    clients = []

    def each_is_answered_or_held():
        return sum(client.done() for client in clients) + len(slow.requests) == len(clients)

    for number in range(40):
        clients.append(asyncio.create_task(router.post(CHAT, json=chat(f"{number}", stream=True))))
        await until(each_is_answered_or_held)
    assert 0 < len(slow.requests) < len(fast.requests) / 2
    for held in slow.requests:
        await answer(held)
    assert [reply.status_code for reply in await asyncio.gather(*clients)] == [200] * 40


async def test_a_worker_whose_counters_move_is_not_ejected_though_it_answers_nothing(stage, serve):
    def count_a_token(scrape):
        slow.series["generation_tokens_total"] += 1
        scrape.reply(slow._metrics().encode())

    slow, hung, well = await stage.worker(holds), await stage.worker(hangs), await stage.worker()
    slow.series["generation_tokens_total"] = 0
    hung.series["generation_tokens_total"] = 0
    slow.pages["/metrics"] = count_a_token
    router = await serve([slow, hung, well], "--policy", "round_robin", "--stall-timeout-secs", 1)
    first = asyncio.create_task(router.post(CHAT, json=chat()))
    await until(lambda: slow.requests)
    # The slow worker has waited longer, so without its counters it would be ejected no later than this one.
    second = asyncio.create_task(router.post(CHAT, json=chat()))
    await until(lambda: f"{hung.url} is ejected" in router.log)
    assert f"{slow.url} is ejected" not in router.log
    await until(lambda: well.requests or len(slow.requests) == 2)
    for held in slow.requests:
        held.reply({"slow": True})
    assert (await first).json() == {"slow": True}
    assert (await second).status_code == 200


@pytest.mark.parametrize("status", [400, 429, 503, 500])
async def test_busy_replies_and_a_request_that_fails_everywhere_eject_nobody(stage, serve, status):
    workers = await stage.workers(2, replies(status))
    if status in (429, 503):
        workers[1].script = answer
    router = await serve(workers, "--policy", "round_robin")
    statuses = {(await router.post(CHAT, json=chat())).status_code for _ in range(200)}
    assert statuses == {200 if status in (429, 503) else status}
    assert await router.metric("kvrouter_worker_up") == 2


async def test_retries_cannot_feed_an_overload(stage, serve):
    workers = await stage.workers(3, replies(503))
    router = await serve(workers)
    for _ in range(300):
        assert (await router.post(CHAT, json=chat())).status_code == 503
    assert 300 < sum(len(worker.requests) for worker in workers) <= 300 + 50 + 30
    assert await router.metric("kvrouter_retries_denied_total") > 200


async def test_a_worker_that_joins_is_not_flooded(stage, serve):
    old, new = await stage.workers(2, hangs)
    new.health = 503
    router = await serve([old, new], "--policy", "power_of_two")

    async def send(count):
        total = len(old.requests) + len(new.requests) + count
        clients.extend([await router.connect(raw_post(chat())) for _ in range(count)])
        await until(lambda: len(old.requests) + len(new.requests) == total)

    clients = []
    await send(30)
    new.health = 200
    await router.reaches(2, "kvrouter_worker_up")
    await send(20)
    assert len(new.requests) == 4
    for seen in new.requests:
        seen.reply({}, headers=[("connection", "close")])
    await router.reaches(46, "kvrouter_worker_in_flight_requests")
    await send(20)
    assert len(new.requests) == 4 + 8


@pytest.mark.parametrize(
    "loss",
    [
        "prefiller in prefill",
        "prefiller before the read",
        "prefiller in the read",
        "decoder in prefill",
        "decoder in the read",
    ],
)
async def test_either_worker_can_be_lost_at_any_point_of_the_handshake(stage, serve, loss):
    async def prefills(exchange):
        if loss == "prefiller in prefill":
            return await prefiller.stop()
        if loss == "decoder in prefill" and len(prefiller.requests) == 1:
            await decoders[0].stop()
        return exchange.reply({"kv_transfer_params": {"remote_block_ids": [[len(prefiller.requests)]]}})

    async def decodes(exchange):
        if "kv_transfer_params" in exchange.json and loss == "prefiller before the read":
            await fails_after_200(exchange)
        elif "kv_transfer_params" in exchange.json and loss == "prefiller in the read":
            prefiller.health = 503
            await exchange.stall()
        elif exchange in decoders[0].requests and loss == "decoder in the read":
            await decoders[0].stop()
        else:
            await answer(exchange)

    prefiller = await stage.worker(prefills)
    decoders = await stage.workers(2 if loss.startswith("decoder") else 1, decodes)
    legs = ["--prefill", prefiller.url, "--decode", *(decoder.url for decoder in decoders)]
    router = await serve([], *legs, "--vllm-pd-disaggregation", "--policy", "round_robin")
    assert (await router.post(CHAT, json=chat(stream=True))).content == token() + DONE
    assert await router.metric("kvrouter_retries_total") == 1
    assert await router.metric("kvrouter_worker_in_flight_requests") == 0


async def test_a_decode_that_has_read_its_kv_outlives_its_prefiller(stage, serve):
    async def prefills(exchange):
        exchange.reply({"kv_transfer_params": {"remote_block_ids": [[1]]}})

    prefiller, decoder = await stage.worker(prefills), await stage.worker(hangs)
    router = await serve([], "--prefill", prefiller.url, "--decode", decoder.url, "--vllm-pd-disaggregation")
    request = asyncio.create_task(router.post(CHAT, json=chat()))
    await until(lambda: decoder.requests)
    scrapes = len(decoder.probes)
    await until(lambda: len(decoder.probes) > scrapes + 5)  # they say that nothing waits there
    prefiller.health = 503
    await router.reaches(1, "kvrouter_worker_up")
    decoder.requests[0].reply({})
    assert ((await request).status_code, len(decoder.requests)) == (200, 1)


async def test_a_request_that_kills_workers_kills_three_at_most(stage, serve):
    async def dies(exchange):
        victim = next(worker for worker in workers if exchange in worker.requests)
        await (victim.stop() if b"poison" in exchange.body else answer(exchange))

    workers = await stage.workers(5, dies)
    router = await serve(workers, "--policy", "round_robin")
    for _ in workers:
        await router.post(CHAT, json=chat())  # so that the connections are reused
    assert (await router.post(CHAT, json=chat("poison"))).status_code == 502
    assert sorted(len(worker.requests) for worker in workers) == [1, 1, 2, 2, 2]
