"""Fleets that share a Redis and a namespace share nothing else."""

import base64
import json
import socket
from pathlib import Path

import pytest

from kvrouter.config.load import load_settings
from kvrouter.discovery import shared_changes
from kvrouter.discovery.fleet_sources import selector_sources, url_sources
from kvrouter.index import locality
from kvrouter.index.identity import same_fleet
from kvrouter.index.locality import Locality
from tests.replicas.admin import add_worker, has_worker, sync
from tests.support.certificates import Certificates
from tests.support.scripted import stored
from tests.support.stage import CHAT, chat, ids, until
from tests.support.stored import stored_blocks

X, Y = ids(2001, 1), ids(2001, 2)
SHOP, LAB = Locality("vllm-0", "shop.svc.cluster.local"), Locality("vllm-0", "lab.svc.cluster.local")


def reload(router, *workers):
    router.inner.configure(load_settings({"worker_urls": [worker.url for worker in workers]}, {}, None))


async def test_a_change_and_a_heartbeat_reach_only_their_own_fleet(stage, redis):
    ours, theirs, added = await stage.workers(3)
    stranger, author, peer = [await stage.router(w, redis_url=redis.url) for w in (theirs, ours, ours)]
    assert await add_worker(author, added)
    await sync(peer, stranger)
    assert [has_worker(router, added) for router in (peer, stranger)] == [True, False]
    await peer.reaches(1, "kvrouter_other_replicas")
    assert await stranger.metric("kvrouter_other_replicas") == 0
    for _ in range(6):
        await stranger.post(CHAT, json=chat())
    assert (len(theirs.requests), len(added.requests)) == (6, 0)


async def test_two_fleets_keep_their_own_changes_to_one_url(stage, redis):
    ours, theirs, contested = await stage.workers(3)
    routers = [await stage.router(worker, redis_url=redis.url) for worker in (ours, theirs)]
    for router, zone in zip(routers, "ab", strict=True):
        await add_worker(router, contested, zone=zone)
    redis.client.config_resetstat()
    await sync(*routers, *routers)
    assert "cmdstat_hset" not in redis.client.info("commandstats")
    for router in routers:
        await router.stop()
    routers = [await stage.router(worker, redis_url=redis.url) for worker in (ours, theirs)]
    assert [router.inner.discovery.roster.wanted[contested.url].zone for router in routers] == ["a", "b"]


@pytest.mark.parametrize("how", ["a reload", "a restart"])
async def test_changes_stay_with_a_fleet_whose_workers_change(stage, redis, monkeypatch, how):
    monkeypatch.setattr(shared_changes, "IN_USE_SECONDS", 1)
    first, second, added = await stage.workers(3)
    router = await stage.router(first, redis_url=redis.url)
    await add_worker(router, added)
    if how == "a reload":
        reload(router, second)
        await sync(router)
    else:
        for workers in ([first, second], [second]):
            await router.stop()
            router = await stage.router(*workers, redis_url=redis.url)
            await until(lambda: redis.client.hlen("kvrouter:v1:fleets") == 1)
    await router.stop()
    same, heir_of_first = [await stage.router(worker, redis_url=redis.url) for worker in (second, first)]
    assert [has_worker(router, added) for router in (same, heir_of_first)] == [True, False]


async def test_a_change_that_names_no_fleet_is_every_fleets_until_the_common_hash_is_deleted(stage, redis):
    ours, theirs, later, added = await stage.workers(4)
    redis.client.hset("kvrouter:v1:roster", added.url, json.dumps({"at": 1, "added": True}))
    routers = [await stage.router(worker, redis_url=redis.url) for worker in (ours, theirs)]
    assert [has_worker(router, added) for router in routers] == [True, True]
    redis.client.delete("kvrouter:v1:roster")
    await sync(*routers)
    await routers[0].stop()
    routers = [await stage.router(worker, redis_url=redis.url) for worker in (ours, later)]
    assert [has_worker(router, added) for router in routers] == [True, False]


async def test_an_undone_change_leaves_nothing_behind(stage, redis, monkeypatch):
    listed, added = await stage.workers(2)
    router = await stage.router(listed, redis_url=redis.url)
    await add_worker(router, added)
    await router.http.delete(f"{router.operator_url}/admin/workers", params={"url": added.url})
    monkeypatch.setattr(shared_changes, "FORGET_SECONDS", -1)
    await sync(router, router)
    assert list(redis.client.scan_iter(_type="hash")) == []


@pytest.mark.parametrize("start_time", [1000.0, None])
async def test_sidecars_with_one_url_are_two_fleets_and_each_stores_its_index(
    stage, redis, monkeypatch, start_time
):
    """One worker plays both hosts' in turn. With equal start times, only the host tells them apart."""
    worker = await stage.worker(events={"replay": True})
    worker.started = start_time

    async def sidecar(host):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        return await stage.router(worker, redis_url=redis.url)

    first = await sidecar("a")
    await worker.publisher.publish(stored(X))
    await until(lambda: len(stored_blocks(redis.client, worker)) == 125)
    added = await stage.worker()
    await add_worker(first, added)
    await first.stop()
    worker.publisher.restart()
    second = await sidecar("b")
    assert (second.credit(X), has_worker(second, added)) == ([0], False)
    await worker.publisher.publish(stored(Y[:32]))
    await until(lambda: second.credit(Y) == [32])
    await second.reaches(1, "kvrouter_index_writer")
    await second.stop()
    assert len(stored_blocks(redis.client, worker)) == 125
    assert len(redis.client.keys("*:log")) == 3  # the added worker has one too


async def test_sidecars_that_run_at_once_both_write_and_are_no_peers(stage, redis, monkeypatch):
    worker = await stage.worker(events={})
    routers = []
    for host in "abb":
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        routers.append(await stage.router(worker, redis_url=redis.url))
        if len(routers) < 3:
            await routers[-1].reaches(1, "kvrouter_index_writer")
    await routers[2].reaches(1, "kvrouter_other_replicas")
    assert await routers[0].metric("kvrouter_other_replicas") == 0
    await routers[0].stop()
    await worker.publisher.publish(stored(X))
    await until(lambda: routers[1].credit(X) == [2000])
    for router in routers[1:]:
        await router.stop()
    assert (await stage.router(worker, redis_url=redis.url)).credit(X) == [2000]


@pytest.mark.parametrize(
    ("url", "across_hosts", "across_namespaces"),
    [
        ("http://127.0.0.1:8000", False, False),
        ("http://[::1]:8000", False, False),
        ("http://localhost:8000", False, False),
        ("dns+http://vllm:8000", True, False),
        ("http://vllm-0.vllm:8000", True, False),
        ("dns+http://vllm.shop.svc:8000", True, True),
        ("http://10.0.0.7:8000", True, True),
    ],
)
def test_a_name_with_a_local_meaning_joins_only_routers_that_share_it(url, across_hosts, across_namespaces):
    settings = load_settings({"worker_urls": [url]}, {}, None)
    own = url_sources(settings, SHOP)
    assert same_fleet(own, url_sources(settings, Locality("vllm-1", SHOP.pod_domain))) == across_hosts
    assert same_fleet(own, url_sources(settings, LAB)) == across_namespaces


def test_a_pods_namespace_is_read_from_its_resolver(tmp_path, monkeypatch):
    monkeypatch.setattr(locality, "RESOLVER_CONFIG", tmp_path / "resolv.conf")
    assert Locality.here().pod_domain == ""
    locality.RESOLVER_CONFIG.write_text(
        "nameserver 10.0.0.10\nsearch shop.svc.cluster.local svc.cluster.local\n"
    )
    assert Locality.here().pod_domain == "shop.svc.cluster.local"


def test_one_borrowed_worker_does_not_join_two_fleets():
    assert not same_fleet(set("abc"), set("cde"))
    assert same_fleet(set("ab"), set("bcdef"))


def test_a_selector_names_a_fleet_within_its_namespace_and_cluster(tmp_path, monkeypatch):
    old, new = (Path(Certificates(tmp_path).ca).read_bytes() for _ in range(2))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))

    def sources(namespace="shop", authorities=old, labels=("app=vllm", "tier=1"), token="a", **flags):
        cluster = {"server": "https://127.0.0.1:1"}
        cluster["certificate-authority-data"] = base64.b64encode(authorities).decode()
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c", "namespace": namespace}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "c", "user": {"token": token}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        settings = load_settings({"service_discovery": True, "selector": list(labels), **flags}, {}, None)
        return selector_sources(settings, SHOP)

    own = sources()
    assert own == sources(labels=("tier=1", "app=vllm"), token="b")
    assert own == sources("lab", service_discovery_namespace="shop")
    assert same_fleet(own, sources(authorities=old + new))
    for other in (sources("lab"), sources(authorities=new), sources(labels=["app=other"])):
        assert not same_fleet(own, other)
