"""Watches one worker: asks what it serves, probes its health and scrapes its load."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import httpx

from kvrouter.fleet.registry import Registry, base_entry
from kvrouter.fleet.reports import SCRAPE_SECONDS, read_event_sources, read_metrics, read_models
from kvrouter.fleet.upstream import OutOfSockets, Pool, UpstreamError
from kvrouter.fleet.worker import Worker
from kvrouter.index.audit import Finding
from kvrouter.index.events import EventSource
from kvrouter.index.feed import Feed

log = logging.getLogger("kvrouter.fleet")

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


class Monitor:
    def __init__(
        self,
        worker: Worker,
        client: httpx.AsyncClient,
        scrapes: Pool,
        feed: Feed,
        event_source: EventSource | None,
        registry: Registry,
        on_models: Callable[[Worker], None],
        on_dead: Callable[[], None],
        on_wrong_tokens: Callable[[str], None],
    ) -> None:
        self.worker, self.feed = worker, feed
        self.problem: str | None = None
        self.probed = asyncio.Event()
        self._client, self._scrapes, self._event_source = client, scrapes, event_source
        self._registry, self._on_models, self._on_dead = registry, on_models, on_dead
        self._on_wrong_tokens = on_wrong_tokens
        self.findings: Counter[Finding] = Counter()
        self._timeouts = 0
        self._sources: list[EventSource] = []
        self._sources_known = False

    async def run(self) -> None:
        while True:
            try:
                await self._probe()
                self.probed.set()
                await (self._watch_load() if self.worker.healthy else asyncio.sleep(RETRY_SECONDS))
            except Exception:
                # Whatever a worker answers, its probes must go on.
                log.exception("Watching %s failed", self.worker.name)
                await asyncio.sleep(SCRAPE_SECONDS * SCRAPES_PER_PROBE)

    async def close(self) -> None:
        await self.feed.close()
        await self._client.aclose()
        self._scrapes.close()

    async def _watch_load(self) -> None:
        """Returns when the next probe is due, which is at once if anything fails."""
        with suppress(httpx.HTTPError):
            for _ in range(SCRAPES_PER_PROBE):
                await asyncio.sleep(max(SCRAPE_SECONDS, len(self._registry.workers) / MAX_SCRAPES_PER_SECOND))
                if not self.worker.healthy or self.worker.report.asleep:
                    return
                await self._scrape()

    async def _probe(self) -> None:
        worker = self.worker
        try:
            (await self._client.get("/health")).raise_for_status()
            if worker.healthy and not worker.report.asleep:
                # Adapters come and go. Only /health can take a worker out.
                with suppress(httpx.HTTPError, ValueError):
                    await self._list_models()
                    if not self._sources_known and await self._find_event_sources():
                        self.feed.start(self._sources)
            else:
                await self._join()
        except (httpx.HTTPError, ValueError) as error:
            self._timeouts = self._timeouts + 1 if isinstance(error, httpx.TimeoutException) else 0
            if not worker.healthy or self._timeouts in (0, MAX_TIMEOUTS):
                self._registry.set_healthy(worker, False)
                self.feed.in_touch = False
                if (problem := _explain(error)) != self.problem:
                    log.warning("%s is down: %s", worker.name, problem)
                self.problem = problem
                # One that only refuses new connections may be finishing its requests.
                failing = isinstance(error, httpx.HTTPStatusError) and error.response.is_server_error
                if self._timeouts or failing or worker.report.asleep:
                    self._on_dead()
        else:
            self._timeouts = 0

    async def _join(self) -> None:
        await self._list_models()
        await self._scrape()
        if self.worker.report.asleep:
            raise ValueError("it is asleep")
        if self.worker.standing.ejected:
            await asyncio.sleep(EJECTED_SECONDS)
            await self._generate()
        await self._find_event_sources()
        self.feed.start(self._sources)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.feed.warm.wait(), WARM_UP_SECONDS)
        self.problem = None
        self._registry.set_healthy(self.worker, True)
        log.info("%s is up, serving %r", self.worker.name, self.worker.cache.state.model)

    async def _generate(self) -> None:
        """A worker that serves no completions refuses this at once, which also shows that it answers."""
        probe = {"model": base_entry(self.worker.models)["id"], "prompt": [0], "max_tokens": 1}
        response = await self._client.post("/v1/completions", json=probe)
        if response.is_server_error or b'"abort"' in response.content:
            raise ValueError("it cannot generate a token")

    async def _list_models(self) -> None:
        response = (await self._client.get("/v1/models")).raise_for_status()
        self._registry.set_models(self.worker, read_models(response.json()))
        self._on_models(self.worker)

    async def _find_event_sources(self) -> bool:
        """False if the worker could not say; the last sources then stay, and it is asked again."""
        if self._event_source:
            self._sources, self._sources_known = [self._event_source], True
            return True
        response = await self._client.get("/kv_event_sources")
        self._sources_known = not response.is_server_error
        if self._sources_known:
            self._sources = []
            with suppress(ValueError):
                self._sources = read_event_sources(response.json(), self.worker.name)
        return self._sources_known

    async def _scrape(self) -> None:
        worker = self.worker
        # Every request of ours that was open at any moment of the scrape may be in it.
        ended_before = worker.ledger.ended_count
        report = read_metrics(await self._metrics_page())
        model = base_entry(worker.models)["id"]
        worker.cache.describe(model, report.block_size, report.capacity_tokens, report.started)
        worker.take_report(report, ended_before)
        if finding := worker.audit.review(report.cache_lookups, report.cache_hits, time.monotonic()):
            self._mend_index(finding, model)

    async def _metrics_page(self) -> bytes:
        """httpx would take several times as long as the page takes to parse."""
        key = self._client.headers.get("authorization")
        try:
            async with asyncio.timeout(self._client.timeout.read):
                reply = await self._scrapes.acquire()
                try:
                    reply.send(b"GET", b"/metrics", f"authorization: {key}\r\n".encode() if key else b"", b"")
                    page = await reply.read_all(MAX_PAGE_BYTES)
                finally:
                    reply.release()
        except TimeoutError:
            raise httpx.ReadTimeout("") from None
        except (UpstreamError, OutOfSockets) as error:
            raise httpx.ReadError(f"/metrics cannot be read: {error}") from None
        return page if reply.status == 200 else b""

    def _mend_index(self, finding: Finding, model: str) -> None:
        if finding is Finding.WRONG_TOKENS:
            self._on_wrong_tokens(model)
            remedy = "Prompts are matched as text for now; check --chat-template and --tokenizer"
        else:
            self.worker.cache.restart("resync")
            self.feed.start(self._sources)
            remedy = "Its blocks are dropped and learned again"
        if not self.findings[finding]:
            log.warning("The index disagrees with %s: %s. %s.", self.worker.name, finding.value, remedy)
        self.findings[finding] += 1


def _explain(error: Exception) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        status = error.response.status_code
        hint = " (give the workers' key with --api-key)" if status in (401, 403) else ""
        return f"{error.request.url.path} answered {status}{hint}"
    if isinstance(error, httpx.TimeoutException):
        return "it does not answer in time"
    if isinstance(error, httpx.ConnectError):
        return f"cannot connect: {error}"
    return str(error) or type(error).__name__
