"""One set of connections to Redis or Valkey: one server, a set watched by Sentinel, or a cluster."""

import asyncio
import random
import re
import ssl
from typing import Any

from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError
from redis.backoff import NoBackoff

from kvrouter.index.redis_url import RedisUrl

TIMEOUT_SECONDS = 2.0

_TIMEOUTS = ("socket_timeout", "socket_connect_timeout")
_AUTHORITIES = {"ssl_ca_certs", "ssl_ca_data", "ssl_ca_path"}


class _Sentinels(Sentinel):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._searching = asyncio.Lock()

    async def discover_master(self, service_name: str) -> Any:
        """One search at a time. Each reorders the list, so that another would skip a sentinel or drop it."""
        async with self._searching:
            try:
                return await super().discover_master(service_name)
            except MasterNotFoundError as error:
                # Its text has a page of every connection's options before each cause.
                causes = re.findall(r">\)> - (.+?)(?=, <|$)", str(error))
                problem = f"no sentinel names a primary for {service_name!r}"
                raise MasterNotFoundError("; ".join([problem, *causes])) from None


class RedisClient:
    """It connects when it is first used."""

    def __init__(self, url: RedisUrl) -> None:
        """Raises what redis-py does for an option that it cannot use."""
        given: dict[str, Any] = dict(parse_url(url.single))
        self.database = given.get("db", 0)
        self._sentinels: list[Redis] = []
        defaults: dict[str, Any] = dict.fromkeys(_TIMEOUTS, TIMEOUT_SECONDS)
        defaults["retry"] = Retry(NoBackoff(), 0)
        if given.keys() & _AUTHORITIES:
            # Python 3.13 changed both flags. An authority that the user names is trusted on every version.
            defaults["ssl_exclude_verify_flags"] = [ssl.VERIFY_X509_STRICT]
            defaults["ssl_include_verify_flags"] = [ssl.VERIFY_X509_PARTIAL_CHAIN]
        self._options: dict[str, Any] = defaults | given | {"ssl": url.single.startswith("rediss:")}
        for name in ("host", "port", "connection_class"):
            self._options.pop(name, None)
        self.commands: Any
        if url.topology == "cluster":
            self.commands = self._cluster(url)
            return
        if url.topology == "sentinel":
            self.commands = self._primary(url)
        else:
            self.commands = Redis.from_url(url.single, **defaults)
        self.commands.connection_pool.make_connection()  # checks the options

    async def any_node(self) -> Redis:
        """A client for channels, which span a cluster. The caller closes it."""
        if isinstance(self.commands, RedisCluster):
            await self.commands.initialize()
            node = random.choice(self.commands.get_nodes())
            return Redis(host=node.host, port=int(node.port), **self._options)
        return Redis(connection_pool=self.commands.connection_pool)

    async def close(self) -> None:
        for client in (self.commands, *self._sentinels):
            await client.aclose()

    def _cluster(self, url: RedisUrl) -> RedisCluster:
        seeds = [ClusterNode(host, port) for host, port in url.nodes]
        # One retry follows a slot that has moved. The seeds are kept, since all addresses may change.
        options: dict[str, Any] = self._options | {"retry": Retry(NoBackoff(), 1)}
        return RedisCluster(
            startup_nodes=seeds, require_full_coverage=False, dynamic_startup_nodes=False, **options
        )

    def _primary(self, url: RedisUrl) -> Any:
        login = {name: self._options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        # A frozen sentinel must leave time to ask the next.
        watching = self._options | login | {"db": 0} | dict.fromkeys(_TIMEOUTS, TIMEOUT_SECONDS / 4)
        sentinel = _Sentinels(url.nodes, sentinel_kwargs=watching, **self._options)
        self._sentinels = sentinel.sentinels
        return sentinel.master_for(url.service)
