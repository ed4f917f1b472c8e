"""Watches one server: asks what it serves and on how many ranks, probes its health and scrapes its load."""

import asyncio
import logging
import random
import ssl
import time
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import httpx
import msgspec

from kvrouter.fleet.entry import Entry
from kvrouter.fleet.listing import Listing
from kvrouter.fleet.pages import TIMEOUT_SECONDS, ErrorStatus, Pages, TooLarge
from kvrouter.fleet.rank import Rank
from kvrouter.fleet.registry import Registry, base_entry
from kvrouter.fleet.scraper import Scraper
from kvrouter.fleet.worker import Worker
from kvrouter.http.errors import OutOfSockets, UpstreamError
from kvrouter.http.upstream import IDLE_SECONDS, Pool
from kvrouter.index.feed import Feed
from kvrouter.index.redis_link import RedisLink
from kvrouter.protocols.completions import COMPLETIONS, CompletionRequest
from kvrouter.protocols.replies import ABORTED
from kvrouter.turns import Turns
from kvrouter.vllm.kv_events import EventSource
from kvrouter.vllm.ranks import Numbering, is_rank_refusal
from kvrouter.vllm.reports import SCRAPE_SECONDS, Report, event_source, read_event_sources

log = logging.getLogger("kvrouter.fleet")

SCRAPES_PER_PROBE = 8
# Of all workers together. In a larger fleet each is scraped, and probed, less often.
MAX_SCRAPES_PER_SECOND = 256
MAX_LISTING_BYTES = 8 << 20
# A longer list of models waits for its turn.
FEW_MODELS = 50
FEW_MODELS_BYTES = 32 << 10
RETRY_SECONDS = 0.5
# A busy worker can be slow to answer; a refusal or an error status counts at once.
MAX_TIMEOUTS = 3
# How long a joining worker is held back for its index to load.
WARM_UP_SECONDS = 0.5
# Before each generating probe, which only an ejected worker gets.
EJECTED_SECONDS = 2.0

_UNANSWERED = (UpstreamError, TimeoutError, OutOfSockets)
# Not the shared generator, from which policies draw.
_jitter = random.Random()


@dataclass(frozen=True)
class Surroundings:
    """What all monitors share."""

    registry: Registry
    pools: MutableMapping[Worker, Pool]
    redis: RedisLink | None
    api_key: Callable[[], str | None]  # a reload may change it
    tls: Callable[[str], ssl.SSLContext]  # for a URL
    on_models: Callable[[Worker], None]
    on_wrong_tokens: Callable[[str], None]
    turns: Turns = field(default_factory=Turns)
    large_pages: set[Scraper] = field(default_factory=set)


class Monitor:
    def __init__(self, entry: Entry, surroundings: Surroundings) -> None:
        self.entry, self._around, self._registry = entry, surroundings, surroundings.registry
        self.probed = asyncio.Event()
        self._pages = Pages(entry.url, surroundings.tls(entry.url), surroundings.api_key, surroundings.turns)
        self._scraper = Scraper(self._pages, surroundings.large_pages)
        self._listing = Listing(self._registry.models)
        self._why_down: str | None = None
        self._timeouts = 0
        self._sources_known = False
        self.ranks = [self._rank(0, None)]

    @property
    def problem(self) -> str | None:
        """Why the server is down, or else which of its pages are of no use."""
        return self._why_down or "; ".join(self._pages.faults.values()) or None

    @cached_property
    def client(self) -> httpx.AsyncClient:
        """For commands that examine the server. It takes too long to make one for every worker."""
        key = self._around.api_key()
        return httpx.AsyncClient(
            base_url=self.entry.url,
            headers={"authorization": f"Bearer {key}"} if key else None,
            timeout=TIMEOUT_SECONDS,
            limits=httpx.Limits(keepalive_expiry=IDLE_SECONDS),
            verify=self._around.tls(self.entry.url),
            trust_env=False,  # requests go straight to the worker, so these must too
        )

    def describe(self, entry: Entry) -> None:
        self._sources_known &= entry.kv_events == self.entry.kv_events
        self.entry = entry
        for rank in self.ranks:
            self._registry.describe(rank.worker, entry)

    async def run(self) -> None:
        await self._around.turns.wait()  # a whole fleet may join at once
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
        if "client" in vars(self):
            await self.client.aclose()
        self._scraper.close()
        self._pages.close()

    def _rank(self, number: int, numbering: Numbering | None) -> Rank:
        around, url = self._around, self.entry.url
        worker = Worker(self.entry, time.monotonic, number, numbering)
        around.pools[worker] = pool = Pool(url, around.tls(url))
        self._registry.add(worker)
        feed = Feed(worker.name, worker.cache, around.redis, around.turns)
        return Rank(worker, pool, feed, around.on_wrong_tokens)

    async def _drop_ranks(self) -> None:
        for rank in self.ranks:
            self._registry.set_healthy(rank.worker, False)
        await self._set_models([])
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
                pause = max(SCRAPE_SECONDS, len(self._registry.workers) / MAX_SCRAPES_PER_SECOND)
                # Workers that joined together must not all answer together.
                await asyncio.sleep(pause * _jitter.uniform(0.75, 1.25))
                if not self._is_up() or self._is_asleep():
                    return
                if self._scraper.due:
                    await self._scrape()
                if self._scraper.failures:
                    return

    async def _probe(self) -> None:
        try:
            with suppress(TooLarge):  # only its status counts
                await self._pages.get("/health")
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
                if self._scraper.due or not self._is_asleep():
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
        if (problem := "it does not answer in time" if self._timeouts else str(error)) != self._why_down:
            log.warning("%s is down: %s", self.entry.url, problem)
        self._why_down = problem
        # One that only refuses new connections may be finishing its requests.
        failing = isinstance(error, ErrorStatus) and error.status >= 500
        for rank in self.ranks:
            self._registry.set_healthy(rank.worker, False)
            rank.feed.in_touch = False
            if self._timeouts or failing or self._is_asleep():
                rank.pool.fail_unanswered()

    async def _admit(self) -> None:
        """Bring in the ranks that are out."""
        out = [rank for rank in self.ranks if not rank.worker.healthy]
        if all(rank.worker.outlier.ejected for rank in self.ranks):
            await asyncio.sleep(EJECTED_SECONDS)
        joining = [
            rank for rank in out if not rank.worker.outlier.ejected or await self._generates(rank.worker)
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
        self._why_down = None
        for rank in joining:
            self._registry.set_healthy(rank.worker, True)
            log.info("%s is up, serving %r", rank.worker.name, rank.worker.cache.state.model)

    async def _generates(self, worker: Worker) -> bool:
        """A worker that serves no completions refuses this at once, which also shows that it answers."""
        probe = CompletionRequest.for_one_token(base_entry(worker.models)["id"], [0])
        now = time.monotonic()
        answer = bytearray()
        try:
            await self._pages.post(COMPLETIONS, worker.data_parallel.header, probe.body.data, answer.extend)
        except ErrorStatus as error:
            if error.status >= 500:
                return False
        except (*_UNANSWERED, TooLarge):
            return False
        if worker.data_parallel.numbering and is_rank_refusal(bytes(answer)):
            worker.data_parallel.numbering.switch(now, now)
            return not worker.data_parallel.numbering.is_ambiguous
        return ABORTED not in probe.read_reply(bytes(answer))

    async def _list_models(self) -> None:
        path = "/v1/models"
        try:
            page = await self._pages.get(path, MAX_LISTING_BYTES)
            if len(page) > FEW_MODELS_BYTES or len(self._listing.entries) > FEW_MODELS:
                await self._around.turns.wait()
            self._listing.read(page)
        except (ErrorStatus, ValueError) as error:
            if self._is_up():
                self._pages.note_fault(path, f"{path} is refused, and its last list stays: {error}")
            if isinstance(error, ErrorStatus):
                raise
            raise ValueError(f"{path} is refused: {error}") from None
        self._pages.note_sound(path)
        # In the same turn, so that the next server that lists the same can share these entries.
        self._registry.set_models(self.ranks[0].worker, self._listing.entries)
        await self._set_models(self._listing.entries)
        self._around.on_models(self.ranks[0].worker)

    async def _set_models(self, entries: list[dict[str, Any]]) -> None:
        for rank in self.ranks:
            worker = rank.worker
            if worker.models != entries:
                if max(len(worker.models), len(entries)) > FEW_MODELS:
                    await self._around.turns.wait()
                self._registry.set_models(worker, entries)

    async def _find_event_sources(self) -> bool:
        """False if the worker could not say; the last sources then stay, and it is asked again."""
        url, several = self.entry.url, len(self.ranks) > 1
        if given := self.entry.kv_events:
            numbers = [rank.worker.data_parallel.rank * several for rank in self.ranks]
            sources = {n: event_source(given.endpoint, given.replay_endpoint, url, n) for n in numbers}
        else:
            try:
                sources = await self._ask_for_sources()
            except ErrorStatus as error:
                if error.status >= 500:
                    self._sources_known = False
                    return False
                sources = {}
        only = next(iter(sources.values())) if len(sources) == 1 and not several else None
        for rank in self.ranks:
            rank.source = sources.get(rank.worker.data_parallel.rank) if several else only
        self._sources_known = True
        return True

    async def _ask_for_sources(self) -> dict[int, EventSource]:
        path = "/kv_event_sources"
        self._pages.note_sound(path)
        try:
            return read_event_sources(msgspec.json.decode(await self._pages.get(path)), self.entry.url)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            self._pages.note_fault(path, f"{path} is refused: {error}")
            return {}

    async def _scrape(self) -> None:
        # Every request of ours that was open at any moment of the scrape may be in it.
        ended_before = {rank: rank.worker.ledger.ended_count for rank in self.ranks}
        reports = await self._scraper.scrape()
        if reports and list(reports) != [rank.worker.data_parallel.rank for rank in self.ranks]:
            await self._follow_ranks(list(reports))
        for rank in self.ranks:
            rank.take_report(reports.get(rank.worker.data_parallel.rank, Report()), ended_before.get(rank, 0))

    async def _follow_ranks(self, numbers: list[int]) -> None:
        if len(numbers) == len(self.ranks) == 1:
            self.ranks[0].worker.data_parallel.rank = numbers[0]
            return
        numbering = Numbering(numbers) if len(numbers) > 1 else None
        await self._drop_ranks()
        self.ranks = [self._rank(number, numbering) for number in numbers]
        await self._set_models(self._listing.entries)
