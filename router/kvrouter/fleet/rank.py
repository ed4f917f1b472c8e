"""One engine of a server: its worker, and the feed and the check of its index."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from kvrouter.fleet.models import base_model_of
from kvrouter.fleet.worker import Worker
from kvrouter.http.upstream import Pool
from kvrouter.index.audit import Finding
from kvrouter.index.feed import Feed
from kvrouter.vllm.event_sources import EventSource
from kvrouter.vllm.metrics import Report

log = logging.getLogger("kvrouter.fleet")


class Rank:
    def __init__(
        self, worker: Worker, pool: Pool, feed: Feed, on_wrong_tokens: Callable[[str], None]
    ) -> None:
        self.worker = worker
        self.pool = pool
        self.feed = feed
        self.source: EventSource | None = None
        self.findings: Counter[Finding] = Counter()
        self._on_wrong_tokens = on_wrong_tokens

    def take_report(self, report: Report, ended_before: int) -> None:
        worker = self.worker
        model = base_model_of(worker)
        if report.started != worker.report.started:
            worker.transfers.coordinates = {}
        worker.cache.describe(model, report.block_size, report.capacity_tokens, report.started)
        worker.take_report(report, ended_before)
        if finding := worker.audit.take_counters(report.cache_lookups, report.cache_hits, time.monotonic()):
            self._mend_index(finding, model)

    async def close(self) -> None:
        await self.feed.close()
        self.pool.close()

    def _mend_index(self, finding: Finding, model: str) -> None:
        if finding is Finding.WRONG_TOKENS:
            self._on_wrong_tokens(model)
            remedy = "The workers are asked for tokens for now; check --chat-template and --tokenizer"
        else:
            self.worker.cache.restart("resync")
            self.feed.start(self.source)
            remedy = "Its blocks are dropped and learned again"
        if not self.findings[finding]:
            log.warning("The index disagrees with %s: %s. %s.", self.worker.name, finding.value, remedy)
        self.findings[finding] += 1
