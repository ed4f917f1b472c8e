"""Watches one server: asks what it serves and on how many ranks, probes its health and scrapes its load."""

import asyncio
import logging
import ssl
import time
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from dataclasses import dataclass

import httpx
import msgspec

from kvrouter.fleet.entry import Entry
from kvrouter.fleet.numbering import REFUSAL, Numbering
from kvrouter.fleet.rank import Rank
from kvrouter.fleet.registry import Registry, base_entry
from kvrouter.fleet.reports import (
    SCRAPE_SECONDS,
    Report,
    event_source,
    read_event_sources,
    read_models,
    read_ranks,
)
from kvrouter.fleet.upstream import (
    IDLE_SECONDS,
    OutOfSockets,
    Pool,
    StaleConnection,
    UpstreamError,
)
from kvrouter.fleet.worker import Worker
from kvrouter.index.feed import Feed
from kvrouter.index.redis_link import RedisLink

log = logging.getLogger("kvrouter.fleet")

TIMEOUT_SECONDS = 5.0
SCRAPES_PER_PROBE = 8
# Of all workers together. In a larger fleet each is scraped, and probed, less often.
MAX_SCRAPES_PER_SECOND = 256
MAX_PAGE_BYTES = 16 << 20
RETRY_SECONDS = 0.5
# A busy worker can be slow to answer; a refusal or an error status counts at once.
MAX_TIMEOUTS = 3
# How long a joining worker is held back for its index to load.
WARM_UP_SECONDS = 0.5
# Before each generating probe, which only an ejected worker gets.
EJECTED_SECONDS = 2.0


class _ErrorStatus(UpstreamError):
    def __init__(self, path: str, status: int) -> None:
        hint = " (give the workers' key with --api-key)" if status in (401, 403) else ""
        super().__init__(f"{path} answered {status}{hint}")
        self.status = status


_UNANSWERED = (UpstreamError, TimeoutError, OutOfSockets)


@dataclass(frozen=True)
class Surroundings:
    """What all monitors share."""

    registry: Registry
    pools: MutableMapping[Worker, Pool]
    redis: RedisLink | None
    api_key: str | None
    tls: Callable[[str], ssl.SSLContext]  # for a URL
    on_models: Callable[[Worker], None]
    on_wrong_tokens: Callable[[str], None]


class Monitor:
    def __init__(self, entry: Entry, surroundings: Surroundings) -> None:
        self.entry, self._around, self._registry = entry, surroundings, surroundings.registry
        self.problem: str | None = None
        self.probed = asyncio.Event()
        key, tls = surroundings.api_key, surroundings.tls(entry.url)
        self._credentials = f"authorization: Bearer {key}\r\n".encode() if key else b""
        self.client = httpx.AsyncClient(
            base_url=entry.url,
            headers={"authorization": f"Bearer {key}"} if key else None,
            timeout=TIMEOUT_SECONDS,
            limits=httpx.Limits(keepalive_expiry=IDLE_SECONDS),
            verify=tls,
            trust_env=False,  # requests go straight to the worker, so probes must too
        )
        self._scrapes = Pool(entry.url, tls)
        self._timeouts = 0
        self._sources_known = False
        self.ranks = [self._rank(0, None)]

    def describe(self, entry: Entry) -> None:
        self._sources_known &= entry.kv_events == self.entry.kv_events
        self.entry = entry
        for rank in self.ranks:
            self._registry.describe(rank.worker, entry)

    async def run(self) -> None:
        while True:
            try:
                await self._probe()
                self.probed.set()
                await (self._watch_load() if self._is_up() else asyncio.sleep(RETRY_SECONDS))
            except Exception:
                # Whatever a worker answers, its probes must go on.
                log.exception("Watching %s failed", self.entry.url)
                await asyncio.sleep(SCRAPE_SECONDS * SCRAPES_PER_PROBE)

    async def close(self) -> None:
        await self._drop_ranks()
        await self.client.aclose()
        self._scrapes.close()

    def _rank(self, number: int, numbering: Numbering | None) -> Rank:
        around, url = self._around, self.entry.url
        worker = Worker(self.entry, time.monotonic, number, numbering)
        around.pools[worker] = pool = Pool(url, around.tls(url))
        self._registry.add(worker)
        return Rank(worker, pool, Feed(worker.name, worker.cache, around.redis), around.on_wrong_tokens)

    async def _drop_ranks(self) -> None:
        dropped, self.ranks = self.ranks, []
        for rank in dropped:
            self._registry.remove(rank.worker)
        await asyncio.gather(*(rank.close() for rank in dropped))

    def _is_up(self) -> bool:
        return any(rank.worker.healthy for rank in self.ranks)

    def _is_asleep(self) -> bool:
        return any(rank.worker.report.asleep for rank in self.ranks)

    async def _watch_load(self) -> None:
        """Returns when the next probe is due, which is at once if anything fails."""
        with suppress(*_UNANSWERED):
            for _ in range(SCRAPES_PER_PROBE):
                await asyncio.sleep(max(SCRAPE_SECONDS, len(self._registry.workers) / MAX_SCRAPES_PER_SECOND))
                if not self._is_up() or self._is_asleep():
                    return
                await self._scrape()

    async def _probe(self) -> None:
        try:
            await self._get("/health")
            if self._is_up() and not self._is_asleep():
                # Adapters come and go. Only /health can take a worker out.
                with suppress(*_UNANSWERED, ValueError):
                    await self._list_models()
                    if not self._sources_known and await self._find_event_sources():
                        for rank in self.ranks:
                            rank.feed.start(rank.source)
                    await self._admit()
            else:
                await self._list_models()
                await self._scrape()
                if self._is_asleep():
                    raise ValueError("it is asleep")
                await self._admit()
        except OutOfSockets:
            pass  # the router's own shortage says nothing of the worker
        except (UpstreamError, TimeoutError, ValueError) as error:
            self._timeouts = self._timeouts + 1 if isinstance(error, TimeoutError) else 0
            if not self._is_up() or self._timeouts in (0, MAX_TIMEOUTS):
                self._take_out(error)
        else:
            self._timeouts = 0

    def _take_out(self, error: Exception) -> None:
        if (problem := "it does not answer in time" if self._timeouts else str(error)) != self.problem:
            log.warning("%s is down: %s", self.entry.url, problem)
        self.problem = problem
        # One that only refuses new connections may be finishing its requests.
        failing = isinstance(error, _ErrorStatus) and error.status >= 500
        for rank in self.ranks:
            self._registry.set_healthy(rank.worker, False)
            rank.feed.in_touch = False
            if self._timeouts or failing or self._is_asleep():
                rank.pool.fail_unanswered()

    async def _admit(self) -> None:
        """Bring in the ranks that are out."""
        out = [rank for rank in self.ranks if not rank.worker.healthy]
        if all(rank.worker.standing.ejected for rank in self.ranks):
            await asyncio.sleep(EJECTED_SECONDS)
        joining = [
            rank for rank in out if not rank.worker.standing.ejected or await self._generates(rank.worker)
        ]
        if not joining:
            if not self._is_up():
                raise ValueError("it cannot generate a token")
            return
        await self._find_event_sources()
        for rank in joining:
            rank.feed.start(rank.source)
        with suppress(TimeoutError):
            async with asyncio.timeout(WARM_UP_SECONDS):
                for rank in joining:
                    await rank.feed.warm.wait()
        self.problem = None
        for rank in joining:
            self._registry.set_healthy(rank.worker, True)
            log.info("%s is up, serving %r", rank.worker.name, rank.worker.cache.state.model)

    async def _generates(self, worker: Worker) -> bool:
        """A worker that serves no completions refuses this at once, which also shows that it answers."""
        probe = {"model": base_entry(worker.models)["id"], "prompt": [0], "max_tokens": 1}
        numbering, now = worker.numbering, time.monotonic()
        rank = {"x-data-parallel-rank": str(numbering.number(worker.rank))} if numbering else None
        try:
            response = await self.client.post("/v1/completions", json=probe, headers=rank)
        except httpx.HTTPError:
            return False
        misnamed = numbering and REFUSAL.search(response.content) and numbering.refused(now, now)
        return not (misnamed or response.is_server_error or b'"abort"' in response.content)

    async def _list_models(self) -> None:
        models = read_models(msgspec.json.decode(await self._get("/v1/models")))
        for rank in self.ranks:
            self._registry.set_models(rank.worker, models)
        self._around.on_models(self.ranks[0].worker)

    async def _find_event_sources(self) -> bool:
        """False if the worker could not say; the last sources then stay, and it is asked again."""
        url, several = self.entry.url, len(self.ranks) > 1
        if given := self.entry.kv_events:
            numbers = [rank.worker.rank * several for rank in self.ranks]
            sources = {n: event_source(given.endpoint, given.replay_endpoint, url, n) for n in numbers}
        else:
            sources = {}
            try:
                sources = read_event_sources(msgspec.json.decode(await self._get("/kv_event_sources")), url)
            except _ErrorStatus as error:
                if error.status >= 500:
                    self._sources_known = False
                    return False
            except ValueError:
                pass
        only = next(iter(sources.values())) if len(sources) == 1 and not several else None
        for rank in self.ranks:
            rank.source = sources.get(rank.worker.rank) if several else only
        self._sources_known = True
        return True

    async def _scrape(self) -> None:
        # Every request of ours that was open at any moment of the scrape may be in it.
        ended_before = {rank: rank.worker.ledger.ended_count for rank in self.ranks}
        try:
            page = await self._get("/metrics")
        except _ErrorStatus:
            page = b""
        reports = read_ranks(page)
        if page and list(reports) != [rank.worker.rank for rank in self.ranks]:
            await self._follow_ranks(list(reports))
        for rank in self.ranks:
            rank.take_report(reports.get(rank.worker.rank, Report()), ended_before.get(rank, 0))

    async def _follow_ranks(self, numbers: list[int]) -> None:
        if len(numbers) == len(self.ranks) == 1:
            self.ranks[0].worker.rank = numbers[0]
            return
        models, numbering = self.ranks[0].worker.models, Numbering(numbers) if len(numbers) > 1 else None
        await self._drop_ranks()
        self.ranks = [self._rank(number, numbering) for number in numbers]
        for rank in self.ranks:
            self._registry.set_models(rank.worker, models)

    async def _get(self, path: str) -> bytes:
        """Raises one of _UNANSWERED. Through httpx, these calls would be most of an idle router's work."""
        async with asyncio.timeout(TIMEOUT_SECONDS):
            try:
                return await self._get_once(path)
            except StaleConnection:
                return await self._get_once(path)

    async def _get_once(self, path: str) -> bytes:
        reply = await self._scrapes.acquire()
        try:
            reply.send(b"GET", path.encode(), self._credentials, b"")
            page = await reply.read_all(MAX_PAGE_BYTES)
        finally:
            reply.release()
        if not 200 <= reply.status < 300:
            raise _ErrorStatus(path, reply.status)
        return page
