"""An operator's calls, on a router that runs in the test's event loop."""


async def add_worker(router, worker, **fields):
    """Also changes a worker that is there. Returns whether the change reached Redis."""
    reply = await router.post(f"{router.operator_url}/admin/workers", json={"url": worker.url, **fields})
    assert reply.status_code == 200
    return reply.json()["shared"]


def has_worker(router, worker):
    return worker.url in router.inner.discovery.roster.wanted


async def sync(*routers):
    """Does now what each would within a second."""
    for router in routers:
        assert await router.inner.discovery.shared.sync()
