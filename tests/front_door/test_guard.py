"""All that shows the fleet has one guard."""

import pytest

from tests.support.stage import until

GUARDED = ("/status", "/metrics", "/admin/workers", "/admin/requests")
TENANT = {"client_keys": [{"key": "t", "tenant": "t"}]}


async def statuses(router, paths=GUARDED, **headers):
    return {(await router.get(router.operator_url + path, headers=headers)).status_code for path in paths}


async def test_an_admin_key_guards_every_page_but_the_probes(stage):
    router = await stage.router(await stage.worker(), admin_key="k", **TENANT)
    assert await statuses(router) == await statuses(router, authorization="Bearer t") == {401}
    assert await statuses(router, authorization="Bearer k", host="router.test") == {200}
    assert await statuses(router, ["/health", "/ready"], host="router.test") == {200}
    public = [await router.get("/metrics", headers={"authorization": f"Bearer {key}"}) for key in "tk"]
    assert [reply.status_code for reply in public] == [401, 200]


@pytest.mark.parametrize("host", ["site.test", "127.0.0.1.site.test", "[", "localhost.site.test:80"])
async def test_on_loopback_a_foreign_host_is_refused(stage, host):
    router = await stage.router(await stage.worker())
    assert await statuses(router) == await statuses(router, host="localhost:1") == {200}
    assert await statuses(router, host=host) == await statuses(router, origin="http://site.test") == {403}
    assert (await router.get("/metrics", headers={"host": host})).status_code == 403


@pytest.mark.parametrize(("flags", "metrics"), [({}, 200), (TENANT, 403), ({"api_key": "k"}, 403)])
async def test_off_loopback_only_a_router_with_no_keys_shows_its_metrics(stage, flags, metrics):
    router = await stage.router(await stage.worker(), **flags)
    router.inner.guard.operator_host = "0.0.0.0"  # as if; tests listen on loopback alone
    assert await statuses(router, ["/status", "/admin/workers"]) == {403}
    assert await statuses(router, ["/metrics"], host="router.test") == {metrics}


async def test_a_new_admin_key_revokes_the_old_one(stage, serve, tmp_path):
    router = await serve([await stage.worker()], config="admin_key: old")
    (path := tmp_path / "kvrouter.yaml").write_text("admin_key: new")
    await until(lambda: "The config is reloaded" in router.log)
    path.write_text("")
    await until(lambda: "only a restart can remove admin_key" in router.log)
    assert await statuses(router, authorization="Bearer old") == {401}
    assert await statuses(router, authorization="Bearer new") == {200}
