"""Keeps operators' changes in Redis, for the fleet's other replicas and for its next start.

Each list of sources has a hash of changes. A replica writes to its own list's, and reads those of all lists
that are of its fleet. The layout is described in docs/replicas.md.
"""

import asyncio
import logging
import time
from collections.abc import Mapping

import msgspec
from msgspec import structs

from kvrouter.discovery.roster import Change, Roster, check_change
from kvrouter.errors import InputError
from kvrouter.index.identity import digest, same_fleet
from kvrouter.index.redis_link import FAILURES, RedisLink

log = logging.getLogger("kvrouter.discovery")

SYNC_SECONDS = 1.0
# By then every replica has learned that a change was undone.
FORGET_SECONDS = 3600.0
# A list of sources is out of use once no replica has had it for this long.
IN_USE_SECONDS = 5

_decode_change = msgspec.json.Decoder(Change).decode
_decode_sources = msgspec.json.Decoder(frozenset[str]).decode


class SharedChanges:
    def __init__(self, roster: Roster, link: RedisLink) -> None:
        self.loaded = asyncio.Event()
        self._roster = roster
        self._link = link
        self._fleets = f"{link.prefix}:fleets"
        # Routers that know of no fleets use this hash alone, so changes pass to and from them here.
        self._common = f"{link.prefix}:roster"
        self._name = ""  # of the list of sources, when it was last stored
        self._syncing = asyncio.Lock()
        self._unreadable: dict[tuple[str, str], str] = {}  # by key and field, the cause
        self._logged: set[tuple[str, str]] = set()

    async def run(self) -> None:
        while True:
            await self.sync()
            self.loaded.set()
            await asyncio.sleep(SYNC_SECONDS)

    async def sync(self) -> bool:
        """False if Redis does not answer. What it lacks is written again, so it may be flushed."""
        try:
            async with self._syncing:
                await self._sync()
        except FAILURES as error:
            log.debug("Changes to the fleet are not shared: %s", self._link.explain(error))
            # With no worker up, nothing else asks Redis.
            self._link.report_reach(error)
            return False
        self._link.report_reach(None)
        return True

    async def _sync(self) -> None:
        sources = self._link.sources
        name = digest(sorted(sources))
        self._unreadable = {}
        lists = await self._read_lists()
        related = [other for other in lists if other != name and same_fleet(sources, lists[other])]
        for other in related:
            await self._load(self._key(other))
        own = await self._load(self._key(name))
        common = await self._load(self._common)
        self._report_unreadable()

        await self._forget_undone(name, own, common)
        if self._roster.changes:
            await self._link.call("SET", f"{self._key(name)}:in-use", "", "EX", IN_USE_SECONDS)
            if name not in lists:
                await self._link.call("HSET", self._fleets, name, msgspec.json.encode(sources))
            await self._store(self._key(name), own, name)
            await self._store(self._common, common, name)
        elif name in lists and not own:
            await self._link.call("HDEL", self._fleets, name)

        # An outdated list would pass this fleet's changes to whichever fleet gets its workers next.
        for other in related:
            if not await self._link.call("EXISTS", f"{self._key(other)}:in-use"):
                await self._retire(other)
        if self._name not in ("", name, *related):
            await self._retire(self._name)
        self._name = name

    def _key(self, name: str) -> str:
        return f"{self._common}:{name}"

    async def _read_lists(self) -> dict[str, frozenset[str]]:
        lists = {}
        for field, data in (await self._link.call("HGETALL", self._fleets)).items():
            name = field.decode(errors="replace")
            try:
                lists[name] = _decode_sources(data)
            except (msgspec.DecodeError, ValueError) as error:
                self._unreadable[self._fleets, name] = str(error)
        return lists

    async def _load(self, key: str) -> dict[str, Change]:
        """Take up this fleet's changes from a hash. Returns all that it holds."""
        stored = {}
        newer = {}
        for field, data in (await self._link.call("HGETALL", key)).items():
            try:
                url = field.decode()
                change = _decode_change(data)
                stored[url] = change
                is_copy = key == self._common and change.fleet
                if not is_copy and change.is_later_than(self._roster.changes.get(url)):
                    check_change(url, change)
                    newer[url] = change
            except (msgspec.DecodeError, ValueError, InputError) as error:
                self._unreadable[key, field.decode(errors="replace")] = str(error)
        if key == self._common and not all(change.is_undone for change in newer.values()):
            log.warning("Admin changes in %s name no fleet, so every fleet on this Redis takes them", key)
        self._roster.merge(newer)
        return stored

    def _report_unreadable(self) -> None:
        for (key, field), cause in self._unreadable.items():
            if (key, field) not in self._logged:
                log.warning("The entry %r of %s cannot be read, and is left out: %s", field, key, cause)
        self._logged = set(self._unreadable)
        self._link.unreadable_changes = len(self._unreadable)

    async def _store(self, key: str, stored: Mapping[str, Change], name: str) -> None:
        """Only a later change replaces an entry, so no two writers take turns at one."""
        words: list[str | bytes] = []
        for url, change in self._roster.changes.items():
            if change.is_later_than(stored.get(url)):
                words += [url, msgspec.json.encode(structs.replace(change, fleet=name))]
        if words:
            await self._link.call("HSET", key, *words)

    async def _forget_undone(self, name: str, own: dict[str, Change], common: dict[str, Change]) -> None:
        changes = self._roster.changes
        limit = time.time() - FORGET_SECONDS
        undone = {url: change for url, change in changes.items() if change.is_undone and change.at < limit}
        for url in undone:
            del changes[url]
        for key, stored in ((self._key(name), own), (self._common, common)):
            urls = [url for url in undone if url in stored and not stored[url].is_later_than(undone[url])]
            if urls:
                await self._link.call("HDEL", key, *urls)

    async def _retire(self, name: str) -> None:
        """Its changes have been copied. A replica that still has that list writes them again."""
        if all(key != self._key(name) for key, _ in self._unreadable):
            await self._link.call("HDEL", self._fleets, name)
            await self._link.call("UNLINK", self._key(name))
