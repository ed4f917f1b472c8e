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
from kvrouter.index.offload_problems import offload_problem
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
        self._warned_of_capacity = False
        self._warned_of_offload = False

    @property
    def offload_problem(self) -> str | None:
        problem = offload_problem(self.worker.cache, self.worker.report)
        if problem is None:
            return None
        return f"{problem.text}. {problem.remedy}".rstrip()

    def take_report(self, report: Report, ended_before: int) -> None:
        worker = self.worker
        model = base_model_of(worker)
        if report.started != worker.report.started:
            worker.transfers.coordinates = {}
        worker.cache.describe(model, report.block_size, report.capacity_tokens, report.started)
        if report.block_size:  # else the scrape failed, or the page says nothing of the cache
            worker.cache.describe_layout(report.cache_kind, report.pool_blocks)
        self._warn_of_assumed_capacity()
        worker.take_report(report, ended_before)
        self._warn_of_offload_problem()
        if finding := worker.audit.take_counters(report.cache_lookups, report.cache_hits, time.monotonic()):
            self._mend_index(finding, model)

    async def close(self) -> None:
        await self.feed.close()
        self.pool.close()

    def _warn_of_assumed_capacity(self) -> None:
        cache = self.worker.cache
        if cache.capacity_is_assumed and not self._warned_of_capacity:
            self._warned_of_capacity = True
            log.warning(
                "%s gives no cache size in vllm:cache_config_info, so %d tokens are assumed.",
                self.worker.name,
                cache.capacity_tokens,
            )

    def _warn_of_offload_problem(self) -> None:
        if not self._warned_of_offload and (problem := self.offload_problem):
            self._warned_of_offload = True
            log.warning("%s: %s", self.worker.name, problem)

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
