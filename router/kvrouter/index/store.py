"""Keeps a worker's cache mirror in Redis, so that a new router starts warm. Requests never wait for it.

The copy is a log: a snapshot, then what has changed. Only the replica that holds the worker's lease writes.
The layout is described in docs/replicas.md. Changing it needs a new FORMAT_VERSION and a migration.
"""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec
from redis.exceptions import ResponseError

from kvrouter.index.cache import CacheState, WorkerCache
from kvrouter.index.redis_link import FAILURES, RETRY_SECONDS, RedisLink
from kvrouter.index.tiers import Changes, Guesses, Tier

log = logging.getLogger("kvrouter.index")

EXPIRY_SECONDS = 3600
LEASE_SECONDS = 3
FLUSH_SECONDS = 0.25
# With nothing to write, the lease is renewed or asked for this often, which also notices an emptied Redis.
IDLE_SECONDS = 0.5
# Entries in one read.
PAGE = 250
# A new snapshot is due once the changes weigh twice the last, in blocks. Entries and changes weigh some too.
MIN_COMPACTED, ENTRY_WEIGHT, CHANGE_WEIGHT = 50_000, 20, 2
MAX_READS = 3

_SETS = ("gpu", "cpu", "storage", "modelled")
_NOT_THE_WRITER, _LOST = -1, -2
# Adds an entry to a list whose length the caller knows; 0 starts it afresh. Returns its length.
# The lease is checked in the same step, so a writer that was paused or cut off can change nothing.
_APPEND = f"""
local lease, list, log = KEYS[1], KEYS[2], KEYS[3]
local replica, length, entry, expiry, commit = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]
local holder = redis.call('GET', lease)
if holder and holder ~= replica then return {_NOT_THE_WRITER} end
redis.call('SET', lease, replica, 'EX', {LEASE_SECONDS})
if length == 0 then redis.call('UNLINK', list)
elseif not holder or redis.call('LLEN', list) ~= length then return {_LOST} end
if entry ~= '' then length = redis.call('RPUSH', list, entry) end
redis.call('EXPIRE', list, expiry)
if commit == '1' then redis.call('RENAME', list, log) end
return length
"""
_RESIGN = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class Entry(msgspec.Struct, omit_defaults=True):
    snapshot: str = ""  # a random name, in the first entry
    scope: str = ""  # in the first entry: where the worker's URL has its meaning, if not everywhere
    changes: dict[str, list[Changes]] = {}
    state: CacheState | None = None  # as of the end of this entry


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Entry).decode


class _Interrupted(Exception):
    """Another replica writes, or what this one wrote is gone."""


class StoredCache:
    """One worker's keys in Redis."""

    def __init__(self, link: RedisLink, worker_url: str, cache: WorkerCache) -> None:
        self._link, self._cache = link, cache
        # The braces keep one worker's keys in one Redis Cluster slot.
        self._prefix = f"{link.prefix}:{{{worker_url}}}"
        self._scope = link.locality.scope(re.sub(r"@\d+$", "", worker_url))
        self._use_keys(self._prefix)
        self._epoch: int | None = None  # the cache epoch that the log holds, but for the journals
        self._length = self._room = 0
        self._state, self._written_at = b"", 0.0

    @property
    def writing(self) -> bool:
        return self._epoch is not None

    def _sets(self) -> Mapping[str, Tier | Guesses]:
        return dict(zip(_SETS, (*self._cache.tiers, self._cache.modelled), strict=True))

    def _use_keys(self, prefix: str) -> None:
        self._lease = f"{prefix}:writer"
        self._log = f"{prefix}:log"
        self._draft = f"{prefix}:draft"

    async def _choose_keys(self) -> None:
        """A URL such as http://127.0.0.1:8000 names many workers. Only the first gets its plain keys."""
        if not self._scope:
            return
        scoped = f"{self._prefix}:{self._scope}"
        if await self._link.call("EXISTS", f"{scoped}:log") or await self._plain_keys_are_taken():
            self._use_keys(scoped)
        else:
            self._use_keys(self._prefix)

    async def _plain_keys_are_taken(self) -> bool:
        try:
            first = await self._link.call("LINDEX", f"{self._prefix}:log", 0)
            return bool(first) and _decode(first).scope not in ("", self._scope)
        except (msgspec.DecodeError, ResponseError):
            return False  # a damaged log is nobody's

    async def restore(self) -> bool:
        """Load the stored blocks, unless they are an earlier process's. False if Redis did not answer."""
        try:
            await self._choose_keys()
            for _ in range(MAX_READS):
                if await self._load():
                    break
        except (msgspec.DecodeError, ValueError, KeyError) as error:
            log.warning("%s cannot be read (%s) and will be rewritten", self._log, error)
        except FAILURES as error:
            if not (isinstance(error, ResponseError) and "WRONGTYPE" in str(error)):
                self._link.report(error)
                return False
        self._link.report(None)
        return True

    async def _load(self) -> bool:
        """False if a new snapshot replaced the log while it was being read."""
        cache, call = self._cache, self._link.call
        first, stored, read = await call("LINDEX", self._log, 0), None, 0
        tiers, modelled = (Tier(), Tier(), Tier()), Guesses()
        sets: dict[str, Tier | Guesses] = dict(zip(_SETS, (*tiers, modelled), strict=True))
        while first and read % PAGE == 0 and (page := await call("LRANGE", self._log, read, read + PAGE - 1)):
            read += len(page)
            for entry in map(_decode, page):
                stored = entry.state or stored
                for name, journal in entry.changes.items():
                    for changes in journal:
                        sets[name].load(changes)
                await asyncio.sleep(0)
        if first != await call("LINDEX", self._log, 0):
            return False
        for blocks in sets.values():
            blocks.loaded()
        own = cache.state
        # With no start time and no events, nothing could ever show that the worker had restarted.
        checkable = stored and (stored.started is not None or stored.exact)
        if stored and checkable and (stored.model, stored.started, -1) == (own.model, own.started, own.seq):
            cache.state = stored
            cache.adopt(tiers, modelled)
        return True

    async def keep(self, in_touch: Callable[[], bool]) -> None:
        """A replica that has lost touch with the worker leaves the writing to others."""
        while True:
            if in_touch():
                await self.flush()
            elif self.writing:
                await self.close()
            idle = IDLE_SECONDS if self._link.status == "connected" else RETRY_SECONDS
            await asyncio.sleep(FLUSH_SECONDS if self.writing else idle)

    async def close(self) -> None:
        """Write the last changes, and let another replica take over at once."""
        await self.flush()
        self._stop_writing()
        with suppress(*FAILURES):
            await self._link.call("EVAL", _RESIGN, 1, self._lease, self._link.replica)

    async def flush(self) -> None:
        try:
            if self._epoch != self._cache.epoch or self._room < 0:
                await self._write_snapshot()
            else:
                await self._write_changes(self._log)
            self._link.report(None)
        except BaseException as error:
            self._stop_writing()  # what Redis holds is now unknown
            if not isinstance(error, (_Interrupted, *FAILURES)):
                raise
            self._link.report(None if isinstance(error, _Interrupted) else error)

    def _stop_writing(self) -> None:
        """Journals stop too, so an outage costs no memory."""
        self._epoch = None
        for blocks in self._sets().values():
            blocks.journal = None

    async def _write_snapshot(self) -> None:
        """It replaces the log only once it is whole, so there is always a copy to load."""
        self._length = 0
        await self._choose_keys()
        await self._append(self._draft, _encode(Entry(snapshot=secrets.token_hex(8), scope=self._scope)))
        epoch, sets = self._cache.epoch, self._sets()
        self._state, self._room = b"", MIN_COMPACTED
        for blocks in sets.values():
            blocks.journal = []
        for name, blocks in sets.items():
            for part in blocks.snapshot():
                self._room += 2 * len(part.labels)
                await self._append(self._draft, _encode(Entry(changes={name: [part]})))
        if epoch != self._cache.epoch:
            raise _Interrupted
        await self._write_changes(self._draft, commit=True)
        self._epoch = epoch

    async def _write_changes(self, key: str, commit: bool = False) -> None:
        """Blocks and sequence number are one entry, so a reader can go on from wherever the log ends."""
        entry, state, now = Entry(state=self._cache.state), _encode(self._cache.state), time.monotonic()
        for name, blocks in self._sets().items():
            if blocks.journal:
                entry.changes[name], blocks.journal = blocks.journal, []
                self._room -= sum(
                    [CHANGE_WEIGHT + len(each.labels) + len(each.removed) for each in entry.changes[name]]
                )
        changed = bool(entry.changes) or state != self._state
        if changed or now - self._written_at >= IDLE_SECONDS:
            self._room -= ENTRY_WEIGHT * changed
            self._state, self._written_at = state, now
            await self._append(key, _encode(entry) if changed else b"", commit)

    async def _append(self, key: str, entry: bytes, commit: bool = False) -> None:
        # A draft that is given up, as when Redis is full, soon frees its memory.
        expiry = EXPIRY_SECONDS if commit or key == self._log else LEASE_SECONDS
        keys, replica = (self._lease, key, self._log), self._link.replica
        self._length = await self._link.call(
            "EVAL", _APPEND, len(keys), *keys, replica, self._length, entry, expiry, int(commit)
        )
        if self._length < 0:
            raise _Interrupted
