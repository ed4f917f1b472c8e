"""`--processes N`."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from tests.support.processes import RouterProcess
from tests.support.scripted import DONE, stored, token
from tests.support.stage import chat, ids, raw_post, until


def children(router):
    pid = router.process.pid
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("with_redis", [False, True])
async def test_processes_share_their_load_and_count_as_one_router(stage, tmp_path, redis, with_redis):
    async def begins(exchange):
        exchange.start_stream()
        exchange.write(token())

    worker, flags = await stage.worker(begins, events={}), ["--redis-url", redis.url] * with_redis
    router = await RouterProcess(stage.stack, tmp_path, [worker], "--processes", 3, *flags).start()
    for _ in range(3):
        await worker.publisher.subscribed()
    await worker.publisher.publish(stored(ids(160)))
    clients = [await router.connect(raw_post(chat(stream=True))) for _ in range(40)]
    await router.reaches(40, "kvrouter_worker_in_flight_requests")

    async def first_knows_all():
        view = (await router.status())["workers"][0]
        return view["replicas_requests"] > 0 and view["replicas_requests"] + view["in_flight_requests"] == 40

    await until(first_knows_all)
    await router.reaches(10, "kvrouter_index_blocks", tier="gpu")
    assert (
        await router.metric("kvrouter_worker_up"),
        await router.metric("kvrouter_index_blocks", tier="gpu"),
    ) == (1, 10)

    async def finish(requests, clients):
        for seen in requests:
            seen.write(DONE)
            seen.write(b"")
        for reader, _ in clients:
            await reader.readuntil(DONE)

    await finish(worker.requests[:25], [])
    await router.reaches(25, "kvrouter_requests_total", status="200")
    assert await router.metric("kvrouter_request_duration_seconds_bucket", le="+Inf") == 25
    for pid in (router.process.pid, *children(router)):
        os.kill(pid, signal.SIGTERM)
    await until(lambda: "Stopping" in router.log)
    await finish(worker.requests[25:], clients)
    assert await router.process.wait() == 0
    assert "Traceback" not in router.log and not list(tmp_path.glob("kvrouter-*"))


@pytest.mark.parametrize("victim", ["the supervisor", "a child"])
async def test_all_stop_when_one_is_killed(stage, tmp_path, victim):
    router = await RouterProcess(stage.stack, tmp_path, [await stage.worker()], "--processes", 2).start()
    pids = children(router)
    os.kill(pids[1] if victim == "a child" else router.process.pid, signal.SIGKILL)
    assert await router.process.wait() != 0
    await until(lambda: all(map(ended, pids)))


SECOND_FREEZES = """
import os, signal
from kvrouter import Policy
forks = []
os.register_at_fork(
    before=lambda: forks.append(1), after_in_child=lambda: forks[1:] and signal.raise_signal(signal.SIGSTOP)
)
class First(Policy):
    def choose(self, request, workers):
        return workers[0]
"""


async def test_none_is_ready_until_all_are(stage, tmp_path, install):
    install("policies", "late", "First", SECOND_FREEZES)
    router = RouterProcess(
        stage.stack, tmp_path, [await stage.worker()], "--processes", 2, "--policy", "late"
    )
    starting = asyncio.create_task(router.start())
    await until(lambda: router.process and "Listening" in router.log and len(children(router)) == 2)

    async def first_waits():
        return "Another process is starting" in (await router.get(f"{router.operator_url}/ready")).text

    try:
        await until(first_waits)
    finally:
        os.kill(children(router)[1], signal.SIGCONT)
    await starting
    answers = [await router.get("/ready", headers={"connection": "close"}) for _ in range(20)]
    assert {answer.status_code for answer in answers} == {200}
