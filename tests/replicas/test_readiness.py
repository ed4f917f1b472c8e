"""A rollout during an outage of the workers must leave replicas that answer."""

from kvrouter.telemetry import status
from tests.support.stage import CHAT, chat, until


async def test_a_fresh_replica_with_no_worker_up_is_ready_after_its_warm_up_time(stage, monkeypatch):
    worker = await stage.worker()
    await worker.stop()
    router = await stage.router(worker, wait=False)
    await router.inner.discovered.wait()
    await router.inner.servers.wait_until_probed()
    assert not await router.ready()
    monkeypatch.setattr(status, "WARM_UP_SECONDS", 0)
    assert await router.ready()
    assert (await router.status())["problem"] == "No worker is up."
    assert (await router.post(CHAT, json=chat())).status_code == 503
    await worker.start()
    await until(lambda: router.workers[0].healthy)
    assert (await router.status())["problem"] is None
