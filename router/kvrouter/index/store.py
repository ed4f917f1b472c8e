"""Keeps each worker's cache mirror in Redis, so that a new router starts warm. Requests never wait for it.

The key layout is described in docs/index.md. Changing it needs a new FORMAT_VERSION and a migration.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import cast

import msgspec
from redis.asyncio import Redis
from redis.asyncio.client import Pipeline
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from kvrouter.index.cache import CacheState, WorkerCache
from kvrouter.index.tiers import Guesses, Tier

log = logging.getLogger("kvrouter.index")

FORMAT_VERSION = 1
EXPIRY_SECONDS = 3600
FLUSH_SECONDS = 0.1
# An idle worker is written this often, which renews its keys and notices an emptied Redis.
IDLE_FLUSH_SECONDS = 2.0
TIMEOUT_SECONDS = 2.0
RETRY_SECONDS = 1.0
# Records handled between two turns of the event loop.
CHUNK = 2000

_FAILURES = (RedisError, OSError)


class RedisStore:
    def __init__(self, url: str) -> None:
        self.redis = Redis.from_url(
            url,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        self.status = "connecting"

    def report(self, error: Exception | None) -> None:
        if error is not None and not self.status.startswith("unavailable"):
            log.warning("Redis is unavailable (%s): the index runs from memory alone", error)
        elif error is None and self.status.startswith("unavailable"):
            log.info("Redis is back: storing the index again")
        self.status = "connected" if error is None else f"unavailable: {error}"

    async def close(self) -> None:
        await self.redis.aclose()


class StoredCache:
    """One worker's keys in Redis."""

    def __init__(self, store: RedisStore, worker_url: str, cache: WorkerCache) -> None:
        self._store, self._redis, self._cache = store, store.redis, cache
        # The braces keep one worker's keys in one Redis Cluster slot.
        prefix = f"kvrouter:v{FORMAT_VERSION}:{{{worker_url}}}"
        self._state_key = f"{prefix}:state"
        self._block_keys = [f"{prefix}:{name}" for name in ("gpu", "cpu", "storage", "modelled")]
        self._epoch: int | None = None  # the cache epoch that Redis holds, but for the journals
        self._flushed = (b"", 0.0)

    def _sets(self) -> list[tuple[str, Tier | Guesses]]:
        return list(zip(self._block_keys, (*self._cache.tiers, self._cache.modelled), strict=True))

    async def restore(self) -> bool:
        """Load the stored blocks, unless they are an earlier process's. False if Redis did not answer."""
        try:
            record = await self._redis.get(self._state_key)
            if record is not None:
                await self._load(msgspec.json.decode(record, type=CacheState))
        except (msgspec.DecodeError, ValueError, ResponseError) as error:
            log.warning("%s cannot be read (%s) and will be rewritten", self._state_key, error)
        except _FAILURES as error:
            self._store.report(error)
            return False
        self._store.report(None)
        return True

    async def _load(self, stored: CacheState) -> None:
        cache = self._cache

        def fits() -> bool:
            state = cache.state
            return (stored.model, stored.started) == (state.model, state.started) and state.seq < 0

        if not fits():
            return
        tiers, modelled = (Tier(), Tier(), Tier()), Guesses()
        sets: list[Tier | Guesses] = [*tiers, modelled]
        for key, blocks in zip(self._block_keys, sets, strict=True):
            cursor = None
            while cursor != 0:
                cursor, records = await self._redis.hscan(key, cursor or 0, count=CHUNK)
                for label, value in cast(dict[bytes, bytes], records).items():
                    blocks.load(int(label), value)
        if fits():
            modelled.sort()
            cache.state, cache.tiers, cache.modelled = stored, tiers, modelled
            self._start_journals()
            self._flushed = (msgspec.json.encode(stored), 0.0)

    async def keep(self) -> None:
        while True:
            await self.flush()
            await asyncio.sleep(FLUSH_SECONDS if self._store.status == "connected" else RETRY_SECONDS)

    async def flush(self) -> None:
        try:
            if self._epoch != self._cache.epoch:
                await self._rewrite()
            await self._write_journals()
        except BaseException as error:
            # What Redis holds is now unknown. Journals stop, so an outage costs no memory.
            self._epoch = None
            for _, blocks in self._sets():
                blocks.journal = None
            if not isinstance(error, _FAILURES):
                raise
            self._store.report(error)

    def _start_journals(self) -> None:
        self._epoch = self._cache.epoch
        for _, blocks in self._sets():
            blocks.journal = set()

    async def _rewrite(self) -> None:
        """The state key goes first and returns last, so that a half-written copy is never loaded."""
        self._start_journals()
        self._flushed = (b"", 0.0)
        sets = self._sets()
        await self._redis.unlink(self._state_key, *self._block_keys)
        for key, blocks in sets:
            entries = blocks.entries()
            for start in range(0, len(entries), CHUNK):
                pipeline = self._redis.pipeline()
                _write(pipeline, key, blocks, entries[start : start + CHUNK])
                await pipeline.execute()

    async def _write_journals(self) -> None:
        """Blocks and sequence number change in one transaction, so a reader can go on from there."""
        if self._epoch != self._cache.epoch:
            return
        state, now = msgspec.json.encode(self._cache.state), time.monotonic()
        last_state, last_time = self._flushed
        changed = state != last_state or any(blocks.journal for _, blocks in self._sets())
        if not changed and now - last_time < IDLE_FLUSH_SECONDS:
            return
        pipeline = self._redis.pipeline()
        pipeline.exists(self._state_key)
        for key, blocks in self._sets():
            _write(pipeline, key, blocks, list(blocks.journal or ()))
            blocks.journal = set()
        pipeline.set(self._state_key, state, ex=EXPIRY_SECONDS)
        existed, *_ = await pipeline.execute()
        self._store.report(None)
        self._flushed = (state, now)
        if last_state and not existed:
            self._epoch = None  # Redis was emptied or restarted


def _write(pipeline: Pipeline, key: str, blocks: Tier | Guesses, labels: Sequence[int]) -> None:
    present: list[int | bytes] = []
    absent: list[int] = []
    for label in labels:
        if (record := blocks.dump(label)) is None:
            absent.append(label)
        else:
            present += (label, record)
    if present:
        pipeline.execute_command("HSET", key, *present)
    if absent:
        pipeline.execute_command("HDEL", key, *absent)
    pipeline.expire(key, EXPIRY_SECONDS)
