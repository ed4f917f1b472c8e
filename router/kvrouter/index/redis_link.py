"""The router's link to Redis: makes its calls, follows a failover, and knows whether Redis answers."""

import asyncio
import logging
import secrets
from contextlib import suppress
from typing import Any

from redis.exceptions import RedisClusterException, RedisError, ResponseError

from kvrouter.errors import InputError
from kvrouter.index.locality import Locality
from kvrouter.index.redis_client import TIMEOUT_SECONDS, RedisClient
from kvrouter.index.redis_url import ENCODING_HINT, RedisUrl
from kvrouter.tasks import cancel_all

log = logging.getLogger("kvrouter.index")

FORMAT_VERSION = 1
RETRY_SECONDS = 1.0
MAX_CALLS = 8  # at once
# After a failover behind a name or a proxy, open connections stay on the old primary, and nothing says so.
RENEW_SECONDS = 15.0

FAILURES = (RedisError, RedisClusterException, OSError)


class RedisLink:
    def __init__(self, url: RedisUrl, namespace: str) -> None:
        """Raises InputError."""
        self.prefix = f"{namespace}:v{FORMAT_VERSION}"
        self.replica = secrets.token_hex(8)
        self.locality = Locality.here()
        self.sources: frozenset[str] = frozenset()  # digests that name the fleet; discovery sets them
        self.unreadable_changes = 0  # operators' changes in Redis that are left out
        self.status = "connecting"
        self._url = url
        self._refuses_writes = False
        self._calls = asyncio.Semaphore(MAX_CALLS)
        self._renewing: list[asyncio.Task[None]] = []
        try:
            self.client = RedisClient(url)
        except (TypeError, ValueError, AttributeError, *FAILURES) as error:
            problem = "--redis-url has an option that cannot be used"
            if url.options_may_be_secret:
                raise InputError(f"{problem}. {ENCODING_HINT}") from None
            raise InputError(f"{problem}: {self.explain(error)}") from None
        # Channels span a server's databases.
        self.channel = f"{self.prefix}:load:{self.client.database}"

    async def call(self, *words: str | bytes | int) -> Any:
        """Raises one of FAILURES."""
        if not self._renewing:
            self._renewing.append(asyncio.create_task(self._keep_renewing()))
        async with asyncio.timeout(TIMEOUT_SECONDS), self._calls:
            return await self.client.commands.execute_command(*words)

    def explain(self, error: Exception) -> str:
        """The cause of a failure, with no password in it."""
        return self._url.redact(str(error)) or "it does not answer"

    def report(self, error: Exception | None) -> None:
        was_unavailable = self.status.startswith("unavailable")
        self._refuses_writes = isinstance(error, ResponseError)
        if error is None:
            if was_unavailable:
                log.info("Redis is back: storing the index again")
            self.status = "connected"
            return
        cause = self.explain(error)
        if not was_unavailable:
            log.warning("Redis is unavailable (%s): the index runs from memory alone", cause)
        self.status = f"unavailable: {cause}"

    def report_reach(self, error: Exception | None) -> None:
        """From a reader. That it gets an answer does not show that a full Redis has room again."""
        answered = error is None or isinstance(error, ResponseError)
        if not answered:
            self.report(error)
        elif not self._refuses_writes:
            self.report(None)

    async def close(self) -> None:
        await cancel_all(self._renewing)
        await self.client.close()

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            try:
                await self._renew()
            except FAILURES as error:
                log.debug("The connections to Redis are not renewed: %s", self.explain(error))

    async def _renew(self) -> None:
        """The old connections stay unless new ones work, so a resolver's outage breaks nothing."""
        spare = RedisClient(self._url)
        try:
            with suppress(ResponseError):  # a refusal is an answer too
                async with asyncio.timeout(2 * TIMEOUT_SECONDS):
                    await spare.commands.exists(f"{self.prefix}:roster")
            old = self.client
            self.client = spare
            spare = old
            await asyncio.sleep(TIMEOUT_SECONDS)  # for calls to end, and for the channel to move
        finally:
            await spare.close()
