"""Keeps operators' changes in Redis, for the other replicas and for the next start."""

import asyncio
import logging
import time

import msgspec

from kvrouter.discovery.roster import Change, Roster
from kvrouter.errors import InputError
from kvrouter.index.redis_link import FAILURES, RedisLink

log = logging.getLogger("kvrouter.discovery")

SYNC_SECONDS = 1.0
# By then every replica has learned that a change was undone.
FORGET_SECONDS = 3600.0


class SharedChanges:
    def __init__(self, roster: Roster, link: RedisLink) -> None:
        self._roster, self._link, self._key = roster, link, f"{link.prefix}:roster"
        self.loaded = asyncio.Event()

    async def run(self) -> None:
        while True:
            await self.sync()
            self.loaded.set()
            await asyncio.sleep(SYNC_SECONDS)

    async def sync(self) -> bool:
        """False if Redis does not answer. What it lacks is written again, so it may be flushed."""
        call, roster = self._link.call, self._roster
        try:
            fields = await call("HGETALL", self._key)
            stored = {url.decode(): msgspec.json.decode(data, type=Change) for url, data in fields.items()}
            roster.merge(stored)
            for url, change in list(roster.changes.items()):
                if change == Change(change.at) and change.at + FORGET_SECONDS < time.time():
                    del roster.changes[url]
                    await call("HDEL", self._key, url)
                elif stored.get(url) != change:
                    await call("HSET", self._key, url, msgspec.json.encode(change))
        except (*FAILURES, msgspec.DecodeError, InputError) as error:
            log.debug("Changes to the fleet are not shared: %r", error)
            # With no worker up, nothing else asks Redis.
            self._link.report_reach(error if isinstance(error, FAILURES) else None)
            return False
        self._link.report_reach(None)
        return True
