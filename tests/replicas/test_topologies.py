"""Redis and Valkey, alone, behind Sentinel and as a cluster, each with TLS and a password."""

import pytest

from kvrouter.errors import InputError
from kvrouter.index.redis_link import RedisLink
from kvrouter.index.redis_url import RedisUrl, read_redis_url
from tests.support.certificates import Certificates
from tests.support.ports import free_port
from tests.support.redis_server import RedisServer
from tests.support.scripted import stored
from tests.support.stage import ids, until
from tests.support.stored import stored_blocks

X, Y = ids(2001, 1), ids(2001, 2)
LOGIN = ":p%40ss@"


@pytest.fixture(params=["redis", "valkey"])
def server(request, stage, tmp_path):
    tls = Certificates(tmp_path)

    def start(*lines, password="p@ss", **options):
        started = RedisServer(
            tmp_path, *lines, kind=request.param, password=password, tls=tls, **options
        ).start()
        stage.stack.callback(started.stop)
        return started

    start.query = f"?ssl_ca_certs={tls.ca}"
    return start


async def shares(stage, url, count=1):
    """Returns the workers and two replicas, the second of which was warmed from the store."""
    workers = await stage.workers(count, events={})
    first = await stage.router(*workers, redis_url=url)
    for worker in workers:
        await worker.publisher.publish(stored(X))
    await first.reaches(125 * count, "kvrouter_index_blocks", tier="gpu")
    await first.stop()
    routers = [await stage.router(*workers, redis_url=url) for _ in range(2)]
    for router in routers:
        assert router.credit(X) == [2000] * count
        await router.reaches(1, "kvrouter_other_replicas")
    return workers, routers


async def test_standalone(stage, server, caplog):
    address = f"127.0.0.1:{server().port}/3{server.query}"
    (worker,), _ = await shares(stage, f"rediss://{LOGIN}{address}")
    refused = await stage.router(worker, redis_url=f"rediss://:wrong-secret@{address}")
    assert (await refused.status())["redis"].startswith("unavailable: invalid username-password")
    assert "wrong-secret" not in caplog.text


async def test_sentinel_through_a_failover(stage, server):
    master = server("repl-diskless-sync-delay 0")
    spare = server(f"replicaof 127.0.0.1 {master.port}")
    await until(lambda: spare.client.info()["master_link_status"] == "up")
    watch = f"monitor m 127.0.0.1 {master.port} 1", "auth-pass m p@ss", "down-after-milliseconds m 1500"
    sentinel = server(*(f"sentinel {line}" for line in watch), sentinel=True, password="other")
    nodes = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"
    url = f"rediss+sentinel://{LOGIN}{nodes}/m{server.query}&sentinel_password=other"
    (worker,), routers = await shares(stage, url)
    await until(lambda: sentinel.client.sentinel_slaves("m"))
    master.stop()
    await worker.publisher.publish(stored(Y))
    await until(lambda: len(stored_blocks(spare.client, worker)) == 250, 60)
    await until(lambda: spare.client.pubsub_numsub("kvrouter:v1:load:0")[0][1] == len(routers))


async def test_cluster(stage, server):
    buses = [free_port() for _ in range(2)]
    nodes = [
        server("cluster-enabled yes", f"cluster-port {bus}", f"cluster-config-file {bus}.nodes")
        for bus in buses
    ]
    for number, node in enumerate(nodes):
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", number * 8192, number * 8192 + 8191)
    nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
    await until(lambda: all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes))
    seeds = f"127.0.0.1:{free_port()},127.0.0.1:{nodes[0].port}"
    await shares(stage, f"rediss+cluster://{LOGIN}{seeds}{server.query}", count=6)


def test_a_url_is_read_in_any_case_and_with_default_ports():
    nodes = (("a", 26379), ("::1", 7))
    expected = RedisUrl("rediss://u:p@a/2?x=1", "sentinel", nodes, "my master")
    assert read_redis_url("REDISS+Sentinel://u:p@a,[::1]:7/my%20master/2?x=1") == expected


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://:secret@a,b", "like redis://host"),
        ("redis+sentinel://:secret@a", "/mymaster"),
        ("redis+cluster://:secret@a/3", "like redis+cluster"),
        ("redis://:secret@a:99999", "out of range"),
        ("redis://:secret@a?colour=red", "colour"),
        ("redis+cluster://:secret@a?colour=red", "colour"),
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url, message):
    with pytest.raises(InputError) as refusal:
        RedisLink(read_redis_url(url), "kvrouter")
    assert message in str(refusal.value) and "secret" not in str(refusal.value)
