"""Discovery and the example manifests, on a real API server."""

import asyncio
import shlex
from pathlib import Path

import pytest
import yaml

from kvrouter.discovery import kubernetes
from tests.fleets.test_membership import begins, fleet_is
from tests.support.command import settings_from
from tests.support.kubernetes import Cluster
from tests.support.scripted import DONE
from tests.support.stage import chat, raw_post, until

CONFIG = Path(__file__).parents[2] / "config"
PODS = "/api/v1/namespaces/default/pods"
pytestmark = pytest.mark.xdist_group("kubernetes")


def documents(name):
    return list(yaml.safe_load_all((CONFIG / name).read_text()))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("kubernetes"))
    try:
        cluster.start_api_server()
        for path in sorted(CONFIG.glob("kubernetes/*.yaml")):
            for document in documents(path):
                cluster.apply(document)
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(autouse=True)
def as_the_router(cluster, monkeypatch):
    """With the rights that the manifest gives it, and no others."""
    path, token = cluster.kubeconfig("kvrouter")
    monkeypatch.setenv("KUBECONFIG", path)
    return token


def run_pod(cluster, name, worker, node="n1", **labels):
    spec = {"nodeName": node, "containers": [{"name": "vllm", "image": "vllm"}]}
    cluster.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec}
    )
    status = {
        "phase": "Running",
        "podIP": worker.host,
        "podIPs": [{"ip": worker.host}],
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    cluster.call("PATCH", f"{PODS}/{name}/status", {"status": status})


async def pod_workers(stage, count, *script):
    first = await stage.worker(*script, host="127.0.0.2")
    return [
        first,
        *[await stage.worker(*script, host=f"127.0.0.{n + 3}", port=first.port) for n in range(count - 1)],
    ]


def test_the_examples_run_valid_commands_with_the_least_rights(cluster, as_the_router):
    for name in ("router", "sidecar"):
        found = documents(f"kubernetes/{name}.yaml")
        (pod,) = [
            d["spec"]["template"]["spec"]
            for d in found
            if d["kind"] == "Deployment" and "redis" not in d["metadata"]["name"]
        ]
        (router,) = [each for each in pod["containers"] if each["name"] == "kvrouter"]
        settings = settings_from(router["args"][1:])
        assert settings.shutdown_grace_period_secs + 10 <= pod["terminationGracePeriodSeconds"]
        assert (router["readinessProbe"]["httpGet"], settings.host) == (
            {"path": "/ready", "port": settings.port},
            "0.0.0.0",
        )
    compose = documents("docker/compose.yaml")[0]["services"]
    assert len(settings_from(shlex.split(compose["kvrouter"]["command"])[1:]).workers) == 2
    own = {"authorization": f"Bearer {as_the_router}"}
    paths = PODS, "/api/v1/pods", "/api/v1/namespaces/default/secrets"
    assert [cluster.http.get(path, headers=own).status_code for path in paths] == [200, 403, 403]


async def test_pods_join_with_their_roles_and_nodes_and_drain_when_they_terminate(stage, serve, cluster):
    first, second, third, stranger = await pod_workers(stage, 4, begins)
    run_pod(cluster, "a", first, app="x")
    run_pod(cluster, "stranger", stranger, app="y")
    flags = (
        "--selector",
        "app=x",
        "--prefill-selector",
        "app=p",
        "tier=1",
        "--service-discovery-port",
        first.port,
    )
    router = await serve([], "--service-discovery", *flags)
    reader, _ = await router.connect(raw_post(chat(stream=True)))
    await until(lambda: first.requests)
    run_pod(cluster, "b", second, "n2", **{"app": "x", "kvrouter/role": "Decode"})
    run_pod(cluster, "c", third, app="p", tier="1")
    cluster.call("DELETE", f"{PODS}/a", {"gracePeriodSeconds": 600})
    others = {second.url: "decode", third.url: "prefill"}
    await fleet_is(router, **others, **{first.url: "draining"})
    assert sorted(worker["node"] for worker in (await router.status())["workers"]) == ["n1", "n1", "n2"]
    first.requests[0].write(DONE)
    first.requests[0].write(b"")
    await reader.readuntil(DONE)
    cluster.call("DELETE", f"{PODS}/a", {"gracePeriodSeconds": 0})
    await fleet_is(router, **others)


async def test_an_expired_watch_and_an_api_server_restart_lose_no_worker(stage, cluster, monkeypatch, caplog):
    first, second, third = await pod_workers(stage, 3)
    watch, expired = kubernetes.AsyncClient.watch, []

    def late_watch(*args, **options):
        if not expired:
            run_pod(cluster, "e", second, app="z")
            expired.append(cluster.compact())
        return watch(*args, **options)

    monkeypatch.setattr(kubernetes.AsyncClient, "watch", late_watch)
    run_pod(cluster, "d", first, app="z")
    router = await stage.router(service_discovery=True, selector=["app=z"], service_discovery_port=first.port)
    await fleet_is(router, **dict.fromkeys([first.url, second.url], "colocated"))
    assert "too old" in caplog.text
    known = list(router.workers)
    cluster.kill_api_server()
    await until(lambda: "ConnectError" in caplog.text)
    assert (await router.complete([1])).status_code == 200
    await asyncio.to_thread(cluster.start_api_server)
    run_pod(cluster, "f", third, app="z")
    await fleet_is(router, **dict.fromkeys([first.url, second.url, third.url], "colocated"))
    assert router.workers[:2] == known
