"""Redis and Valkey, alone, behind Sentinel or a proxy and as a cluster, and through their failovers."""

import asyncio
import ssl
from contextlib import closing, suppress

import pytest

from kvrouter.index import feed, redis_link
from kvrouter.index.redis_link import RedisLink
from kvrouter.index.redis_url import read_redis_url
from kvrouter.index.store import StoredCache
from kvrouter.scheduling.channels import RedisChannel
from kvrouter.tasks import cancel_all
from tests.replicas.admin import add_worker, has_worker
from tests.support.certificates import Certificates, make_strict_the_default, old_authority
from tests.support.ports import free_port
from tests.support.redis_server import RedisServer
from tests.support.scripted import stored
from tests.support.stage import COMPLETIONS, ids, raw_post, until
from tests.support.stored import key, stored_blocks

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
    workers = await stage.workers(count, lambda exchange: exchange.stall(), events={})
    first = await stage.router(*workers, redis_url=url)
    for worker in workers:
        await worker.publisher.publish(stored(X))
    await first.reaches(125 * count, "kvrouter_index_blocks", tier="gpu")
    await first.stop()
    routers = [await stage.router(*workers, redis_url=url) for _ in range(2)]
    for router in routers:
        await until(lambda router=router: router.credit(X) == [2000] * count)
        await router.reaches(1, "kvrouter_other_replicas")
    return workers, routers


async def go_on_sharing(stage, url, workers, routers, primary_of):
    """After a failover. `primary_of` gives the server that now holds a worker's keys."""
    first, second = routers
    for worker in workers:
        await worker.publisher.publish(stored(Y))
    await until(lambda: all(len(stored_blocks(primary_of(w).client, w)) == 250 for w in workers), 60)
    await until(lambda: first.inner._redis.status == "connected")
    newcomer = await stage.router(*workers, redis_url=url)
    await until(lambda: newcomer.credit(Y) == [2000] * len(workers))
    for router in (*routers, newcomer):
        await router.reaches(2, "kvrouter_other_replicas")
    _, client = await first.connect(raw_post({"model": "m", "prompt": X}, path=COMPLETIONS))
    await until(lambda: not (second.idle() or newcomer.idle()))
    client.close()
    added = await stage.worker()
    await add_worker(second, added)
    await until(lambda: has_worker(first, added) and has_worker(newcomer, added))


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
    user = "user watcher on >other +@all ~* &*"
    sentinel = server(*(f"sentinel {line}" for line in watch), user, sentinel=True, password="unused")
    nodes = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"
    login = "sentinel_username=watcher&sentinel_password=other"
    url = f"rediss+sentinel://{LOGIN}{nodes}/m{server.query}&{login}"
    workers, routers = await shares(stage, url)
    await until(lambda: sentinel.client.sentinel_slaves("m"))
    master.stop()
    await go_on_sharing(stage, url, workers, routers, lambda _: spare)


async def test_connections_that_search_together_skip_and_drop_no_sentinel(stage, redis, tmp_path):
    sentinel = RedisServer(tmp_path, f"sentinel monitor m 127.0.0.1 {redis.port} 1", sentinel=True).start()
    stage.stack.callback(sentinel.stop)
    dead = free_port()
    url = f"redis+sentinel://127.0.0.1:{dead},127.0.0.1:{sentinel.port}/m"
    link = RedisLink(read_redis_url(url), "kvrouter")
    stage.stack.push_async_callback(link.close)
    assert all(await asyncio.gather(*(link.call("PING") for _ in range(8))))
    ports = [each.connection_pool.connection_kwargs["port"] for each in link.client._sentinels]
    assert ports == [sentinel.port, dead]


async def test_a_failed_search_names_its_causes_briefly(stage):
    dead = free_port()
    link = RedisLink(read_redis_url(f"redis+sentinel://127.0.0.1:{dead}/m"), "kvrouter")
    stage.stack.push_async_callback(link.close)
    with pytest.raises(redis_link.FAILURES, match=f"no sentinel names a primary for 'm'; .*{dead}") as raised:
        await link.call("PING")
    assert len(str(raised.value)) < 200


async def test_a_replica_that_ends_before_it_tries_redis_again_stores_what_it_has(stage, redis, monkeypatch):
    async def unreachable(_):
        return False

    monkeypatch.setattr(feed, "RETRY_SECONDS", 3600)
    monkeypatch.setattr(StoredCache, "restore", unreachable)
    worker = await stage.worker(events={})
    router = await stage.router(worker, redis_url=redis.url)
    await worker.publisher.publish(stored(X))
    await router.reaches(125, "kvrouter_index_blocks", tier="gpu")
    await router.stop()
    assert len(stored_blocks(redis.client, worker)) == 125


async def test_cluster_through_a_failover(stage, server):
    buses = [free_port() for _ in range(4)]
    lines = "cluster-enabled yes", "cluster-node-timeout 1500", "repl-diskless-sync-delay 0"
    nodes = [server(*lines, f"cluster-port {bus}", f"cluster-config-file {bus}.nodes") for bus in buses]
    doomed, *survivors, spare = nodes
    # Three primaries make a majority without one. It has nearly all slots, and so the routers' keys.
    for node, slots in zip(nodes, [(2, 16383), (0, 0), (1, 1)], strict=False):
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
    for node, bus in zip(nodes[1:], buses[1:], strict=True):
        doomed.client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
    await until(lambda: all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes))
    spare.client.execute_command("CLUSTER", "REPLICATE", doomed.client.execute_command("CLUSTER", "MYID"))
    await until(lambda: spare.client.info()["master_link_status"] == "up")
    seeds = f"127.0.0.1:{free_port()},127.0.0.1:{doomed.port},127.0.0.1:{survivors[0].port}"
    url = f"rediss+cluster://{LOGIN}{seeds}{server.query}"
    workers, routers = await shares(stage, url, count=3)
    await until(
        lambda: all(len(node.client.execute_command("CLUSTER", "SLOTS")[-1]) == 4 for node in survivors)
    )
    doomed.stop()
    await until(lambda: spare.client.info()["role"] == "master")
    await until(lambda: spare.client.cluster("info")["cluster_state"] == "ok")

    def primary_of(worker):
        slot = spare.client.execute_command("CLUSTER", "KEYSLOT", key(worker, "log"))
        return survivors[slot] if slot < 2 else spare

    await go_on_sharing(stage, url, workers, routers, primary_of)


class Proxy:
    """As with a DNS name, a new target gets only the new connections."""

    def __init__(self, target):
        self.target = target
        self.open = []  # the target of each connection

    async def start(self, stage):
        self.server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        stage.stack.callback(self.server.close)
        return f"redis://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"

    async def _relay(self, reader, writer):
        target = self.target
        target_reader, target_writer = await asyncio.open_connection("127.0.0.1", target.port)
        self.open.append(target)
        await asyncio.gather(self._copy(reader, target_writer), self._copy(target_reader, writer))
        self.open.remove(target)

    async def _copy(self, reader, writer):
        with closing(writer), suppress(ConnectionError):
            while (data := await reader.read(1 << 16)) and not writer.is_closing():
                writer.write(data)


async def test_every_connection_follows_a_failover_behind_a_proxy(stage, tmp_path, redis, monkeypatch):
    monkeypatch.setattr(redis_link, "RENEW_SECONDS", 0.5)
    promoted = RedisServer(tmp_path, "repl-diskless-sync-delay 0").start()
    stage.stack.callback(promoted.stop)
    proxy = Proxy(redis)
    url = await proxy.start(stage)
    workers, routers = await shares(stage, url)
    redis.client.replicaof("127.0.0.1", promoted.port)
    proxy.target = promoted
    await until(lambda: redis not in proxy.open, 30)
    await go_on_sharing(stage, url, workers, routers, lambda _: promoted)


async def test_renewals_lose_and_repeat_no_message(stage, redis, monkeypatch):
    monkeypatch.setattr(redis_link, "RENEW_SECONDS", 0.01)
    monkeypatch.setattr(redis_link, "TIMEOUT_SECONDS", 0.3)
    link = RedisLink(read_redis_url(redis.url), "kvrouter")
    stage.stack.push_async_callback(link.close)
    heard = []
    listening = asyncio.create_task(RedisChannel(link).listen(heard.append))
    stage.stack.push_async_callback(cancel_all, [listening])
    await until(lambda: redis.client.pubsub_channels())
    await link.call("PING")
    sent = []
    clients = set()
    while len(clients) < 5:
        clients.add(link.client)
        sent.append(b"%d" % len(sent))
        redis.client.publish(link.channel, sent[-1])
        await asyncio.sleep(0.0005)
    await until(lambda: sent[-1] in heard)
    assert heard == sent


async def test_connections_stay_while_new_ones_cannot_be_made(stage, redis, monkeypatch, caplog):
    monkeypatch.setattr(redis_link, "RENEW_SECONDS", 0.01)
    caplog.set_level("DEBUG", "kvrouter.index")
    proxy = Proxy(redis)
    link = RedisLink(read_redis_url(await proxy.start(stage)), "kvrouter")
    stage.stack.push_async_callback(link.close)
    await link.call("SET", "a", "b")
    proxy.server.close()
    await until(lambda: "are not renewed" in caplog.text)
    assert await link.call("GET", "a") == b"b"


async def test_a_named_authority_need_not_pass_strict_checks(stage, tmp_path, tmp_path_factory, monkeypatch):
    make_strict_the_default(monkeypatch)
    tls = Certificates(tmp_path, old_authority())
    server = RedisServer(tmp_path, tls=tls).start()
    stage.stack.callback(server.stop)
    with pytest.raises(ssl.SSLCertVerificationError, match="key usage"):
        await asyncio.open_connection("127.0.0.1", server.port, ssl=ssl.create_default_context(cafile=tls.ca))

    async def ping(authority):
        url = f"rediss://127.0.0.1:{server.port}?ssl_ca_certs={authority}"
        link = RedisLink(read_redis_url(url), "kvrouter")
        stage.stack.push_async_callback(link.close)
        return await link.call("PING")

    assert await ping(tls.ca)
    with pytest.raises(redis_link.FAILURES, match="certificate verify failed"):
        await ping(Certificates(tmp_path_factory.mktemp("other")).ca)
