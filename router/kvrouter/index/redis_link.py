"""The connection to Redis or Valkey: one server, a set watched by Sentinel, or a cluster."""

import asyncio
import logging
import random
import secrets
from typing import Any

from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError, ResponseError

from kvrouter.errors import InputError
from kvrouter.index.redis_url import RedisUrl

log = logging.getLogger("kvrouter.index")

FORMAT_VERSION = 1
TIMEOUT_SECONDS = 2.0
RETRY_SECONDS = 1.0
MAX_CALLS = 8  # at once

FAILURES = (RedisError, RedisClusterException, OSError)
_QUICK = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}


class RedisLink:
    def __init__(self, url: RedisUrl, namespace: str) -> None:
        """Raises InputError."""
        self.prefix = f"{namespace}:v{FORMAT_VERSION}"
        self.replica = secrets.token_hex(8)
        self.status = "connecting"
        self._refuses_writes = False
        self._calls = asyncio.Semaphore(MAX_CALLS)
        self._sentinels: list[Redis] = []
        try:
            self._client = self._connect(url)
            # Channels span a server's databases.
            self.channel = f"{self.prefix}:load:{parse_url(url.single).get('db', 0)}"
        except (TypeError, ValueError, *FAILURES) as error:
            raise InputError(f"--redis-url has an option that cannot be used: {error}") from None

    async def call(self, *words: str | bytes | int) -> Any:
        """Raises one of FAILURES."""
        async with asyncio.timeout(TIMEOUT_SECONDS), self._calls:
            return await self._client.execute_command(*words)

    async def any_node(self) -> Redis:
        """A client for channels, which span a cluster. The caller closes it."""
        if isinstance(self._client, RedisCluster):
            await self._client.initialize()
            node = random.choice(self._client.get_nodes())
            return Redis(host=node.host, port=int(node.port), **self._options)
        return Redis(connection_pool=self._client.connection_pool)

    def report(self, error: Exception | None) -> None:
        cause = str(error) or "it does not answer"
        if error is not None and not self.status.startswith("unavailable"):
            log.warning("Redis is unavailable (%s): the index runs from memory alone", cause)
        elif error is None and self.status.startswith("unavailable"):
            log.info("Redis is back: storing the index again")
        self.status = "connected" if error is None else f"unavailable: {cause}"
        self._refuses_writes = isinstance(error, ResponseError)

    def report_reach(self, error: Exception | None) -> None:
        """From a reader. That it gets an answer does not show that a full Redis has room again."""
        answered = error is None or isinstance(error, ResponseError)
        if not (answered and self._refuses_writes):
            self.report(None if answered else error)

    async def close(self) -> None:
        for client in (self._client, *self._sentinels):
            await client.aclose()

    def _connect(self, url: RedisUrl) -> Any:
        never: dict[str, Any] = {**_QUICK, "retry": Retry(NoBackoff(), 0)}
        if not url.topology:
            client = Redis.from_url(url.single, **never)
            client.connection_pool.make_connection()  # type: ignore[no-untyped-call]  # checks the options
            return client
        given: dict[str, Any] = dict(parse_url(url.single))
        sentinel_password = given.pop("sentinel_password", None)
        options = {name: given[name] for name in given.keys() - {"host", "port", "connection_class"}}
        self._options = options = {**never, **options, "ssl": url.single.startswith("rediss:")}
        if url.topology == "cluster":
            nodes = [ClusterNode(host, port) for host, port in url.nodes]
            # One retry follows a slot that has moved. The seeds are kept, since all addresses may change.
            options = {**options, "retry": Retry(NoBackoff(), 1)}
            return RedisCluster(
                startup_nodes=nodes, require_full_coverage=False, dynamic_startup_nodes=False, **options
            )
        watching = {**options, "username": None, "password": sentinel_password, "db": 0}
        # A frozen sentinel must leave time to ask the next.
        watching |= dict.fromkeys(_QUICK, TIMEOUT_SECONDS / 4)
        sentinel = Sentinel(url.nodes, sentinel_kwargs=watching, **options)
        self._sentinels = sentinel.sentinels
        return sentinel.master_for(url.service)
