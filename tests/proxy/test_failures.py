"""Retries and health."""

import pytest

from tests.support.scripted import answer
from tests.support.stage import CHAT, chat, until


def replies(status):
    async def script(exchange):
        exchange.reply({"error": {"code": status}}, status, [("retry-after", "7")])

    return script


async def drops(exchange):
    exchange.drop()


async def drops_after_headers(exchange):
    exchange.start_stream()
    exchange.drop()


async def talks_nonsense(exchange):
    exchange.writer.write(b"SSH-2.0\r\n")


@pytest.mark.parametrize("fault", [drops, drops_after_headers, talks_nonsense, replies(500), replies(503)])
async def test_a_failure_before_the_first_byte_is_retried_elsewhere(stage, fault):
    workers = [*await stage.workers(2, fault), await stage.worker()]
    router = await stage.router(*workers, policy="round_robin")
    response = await router.post(CHAT, json=chat(stream=True))
    assert (response.status_code, response.text.endswith("[DONE]\n\n")) == (200, True)
    assert [len(worker.requests) for worker in workers] == [1, 1, 1]
    assert await router.metric("kvrouter_retries_total") == 2
    assert router.idle()


@pytest.mark.parametrize(("fault", "status"), [(drops, 502), (replies(503), 503)])
async def test_at_most_two_others_are_tried(stage, fault, status):
    workers = await stage.workers(5, fault)
    response = await (await stage.router(*workers)).post(CHAT, json=chat())
    assert (response.status_code, response.json()["error"]["code"]) == (status, status)
    assert sorted(len(worker.requests) for worker in workers) == [0, 0, 1, 1, 1]


async def test_a_client_error_is_not_retried(stage):
    workers = await stage.workers(2, replies(400))
    assert (await (await stage.router(*workers)).post(CHAT, json=chat())).status_code == 400
    assert sum(len(worker.requests) for worker in workers) == 1


async def test_client_errors_and_busy_replies_never_take_a_worker_out(stage):
    worker = await stage.worker()
    router = await stage.router(worker)
    for status in (400, 429, 503):
        worker.script = replies(status)
        for _ in range(30):
            response = await router.post(CHAT, json=chat())
            assert (response.status_code, response.headers["retry-after"]) == (status, "7")
    worker.script = answer
    assert (await router.post(CHAT, json=chat())).status_code == 200


async def test_probes_take_a_worker_out_and_bring_it_back(stage):
    sick, well = await stage.workers(2)
    router = await stage.router(sick, well, policy="round_robin")
    sick.health = 503
    await until(lambda: not router.workers[0].healthy)
    for _ in range(4):
        await router.post(CHAT, json=chat())
    assert (len(sick.requests), await router.metric("kvrouter_worker_up")) == (0, 1)
    sick.health = 200
    await until(lambda: router.workers[0].healthy)
    await router.post(CHAT, json=chat())
    assert len(sick.requests) == 1


async def test_with_every_worker_down_the_router_stays_ready_and_answers_503(stage):
    worker = await stage.worker()
    router = await stage.router(worker)
    await worker.stop()
    assert (await router.post(CHAT, json=chat())).status_code in (502, 503)
    statuses = [(await router.get(path)).status_code for path in ("/health", "/ready")]
    assert [*statuses, (await router.post(CHAT, json=chat())).status_code] == [200, 200, 503]
    assert (await router.status())["problem"] == "No worker is up."
    await worker.start()
    await until(lambda: router.workers[0].healthy)
    assert (await router.post(CHAT, json=chat())).status_code == 200


async def test_a_request_on_a_dead_engine_goes_elsewhere(stage):
    async def dies(exchange):
        dead.health = 503
        await exchange.stall()

    dead, well = await stage.worker(dies), await stage.worker()
    router = await stage.router(dead, well, policy="round_robin")
    assert (await router.post(CHAT, json=chat())).status_code == 200
    assert (len(dead.requests), len(well.requests)) == (1, 1)


async def test_a_busy_holder_of_a_stored_response_is_not_a_404(stage):
    workers = await stage.worker(replies(503)), await stage.worker(replies(404))
    router = await stage.router(*workers, policy="round_robin")
    assert (await router.get("/v1/responses/resp_1")).status_code == 503


async def test_a_fault_in_the_router_has_openais_shape_and_is_logged(stage, monkeypatch, caplog):
    router = await stage.router(await stage.worker())
    monkeypatch.setattr("kvrouter.protocols.request.check_nesting", lambda *arguments: 1 / 0)
    reply = await router.post(CHAT, json=chat())
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
    assert "ZeroDivisionError" in caplog.text
