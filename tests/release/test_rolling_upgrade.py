"""A router of the release and one of today, as processes on one Redis."""

import os
import subprocess
import sys

import pytest

from tests.release.release import admin_workers, cached_tokens, unpack
from tests.support.processes import RouterProcess, started
from tests.support.scripted import removed, stored, token
from tests.support.stage import COMPLETIONS, ids, raw_post, until
from tests.support.stored import stored_blocks

X, Y = ids(2001, 1), ids(2001, 2)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release"))


@pytest.fixture
def replica(stage, tmp_path, redis, release):
    def make(age, workers):
        python_path = release if age == "old" else ()
        return RouterProcess(
            stage.stack, tmp_path, workers, "--redis-url", redis.url, python_path=python_path
        )

    return make


def test_the_old_replica_runs_the_releases_code(release):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, release))}
    program = (
        "import kvrouter, kvrouter_policies; print(kvrouter.__file__); print(kvrouter_policies.__file__)"
    )
    files = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).splitlines()
    assert [file.startswith(str(release[0])) for file in files] == [True, True]


async def test_each_sees_the_others_load(stage, replica):
    async def script(exchange):
        exchange.start_stream()
        exchange.write(token())

    async def reports(router, count):
        async def arrived():
            return sum(worker["replicas_requests"] for worker in (await router.status())["workers"]) == count

        await until(arrived)

    worker = await stage.worker(script)
    old, new = await started(replica("old", [worker]), replica("new", [worker]))
    for router in (old, new):
        await router.reaches(1, "kvrouter_other_replicas")
    for sender, watcher, prompt in ((old, new, X), (new, old, Y)):
        body = {"model": "m", "prompt": prompt, "stream": True}
        _, client = await sender.connect(raw_post(body, "x-slo-tpot-ms: 40", path=COMPLETIONS))
        await reports(watcher, 1)
        # The worker publishes no events, so the prompt's blocks came with the report.
        assert await cached_tokens(watcher, worker, prompt) == 2000
        client.close()
        await reports(watcher, 0)
    assert "Traceback" not in old.log + new.log


async def test_an_admin_change_on_either_reaches_the_other(stage, replica):
    async def change(router, other, method, **request):
        reply = await router.http.request(method, f"{router.operator_url}/admin/workers", **request)
        assert reply.json()["shared"]

        async def agree():
            return draining(await admin_workers(other)) == draining(await admin_workers(router))

        await until(agree)

    def draining(workers):
        return {url: worker["draining"] for url, worker in workers.items()}

    a, b, c, d, e = await stage.workers(5)
    old, new = await started(replica("old", [a, b, c]), replica("new", [a, b, c]))
    for router, other, added, dropped in ((old, new, d, b), (new, old, e, c)):
        await change(router, other, "POST", json={"url": added.url})
        await change(router, other, "POST", json={"url": added.url, "draining": True})
        await change(router, other, "DELETE", params={"url": dropped.url})
    for router in (old, new):
        assert draining(await admin_workers(router)) == {a.url: False, d.url: True, e.url: True}


@pytest.mark.parametrize(("writes", "reads"), [("old", "new"), ("new", "old")])
async def test_the_index_that_either_writes_is_loaded_and_taken_over(stage, redis, replica, writes, reads):
    worker = await stage.worker(events={})
    writer = await replica(writes, [worker]).start()
    await worker.publisher.subscribed()
    await worker.publisher.publish(stored(X), stored(Y, medium="CPU"))
    await until(lambda: len(stored_blocks(redis.client, worker)) == 125)

    reader = await replica(reads, [worker]).start()
    assert await cached_tokens(reader, worker, X) == 2000
    assert await reader.metric("kvrouter_index_blocks", tier="cpu") == 125
    assert await reader.metric("kvrouter_index_writer") == 0

    await worker.publisher.subscribed()
    writer.process.terminate()
    await writer.process.wait()
    await worker.publisher.publish(removed(X, 100))
    await until(lambda: len(stored_blocks(redis.client, worker)) == 100)
