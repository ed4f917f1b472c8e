"""Scrapes one server's /metrics, at a bounded cost however large the page is."""

import time

from kvrouter.fleet.pages import LARGE_PAGE_BYTES, ErrorStatus, Pages, TooLarge
from kvrouter.http.errors import UpstreamError
from kvrouter.vllm.metrics import MetricsPage, Report
from kvrouter.vllm.routes import METRICS

SCRAPE_SECONDS = 0.25
MAX_PAGE_BYTES = 64 << 20
# Of all large pages together. Each is scraped as much less often as that takes.
LARGE_BYTES_PER_SECOND = 4 << 20
# After this many, the server is used without its page.
MAX_CONSECUTIVE_FAILURES = 3
# Counters that are read less often than this cannot show that an engine hangs.
FRESH_SECONDS = 2.0


class Scraper:
    def __init__(self, pages: Pages, large: set["Scraper"]) -> None:
        """`large` is shared by all scrapers: those whose last page was large."""
        self.consecutive_failures = 0
        self._pages = pages
        self._large = large
        self._next_at = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_at

    def close(self) -> None:
        self._large.discard(self)

    async def scrape(self) -> dict[int, Report]:
        """A report for each rank, or none if the page is of no use. Raises while a failure may yet pass."""
        page = MetricsPage()
        size = 0

        def take(piece: bytes) -> None:
            nonlocal size
            size += len(piece)
            page.feed(piece)

        try:
            try:
                await self._pages.read(METRICS, MAX_PAGE_BYTES, take)
            except TooLarge as error:
                # vLLM's page grows at its end, with the adapters, so its beginning is still of use.
                reports = page.reports()
                self._pages.note_fault(METRICS, f"only the beginning of {METRICS} is read: {error}")
            else:
                page.feed(b"\n")
                reports = page.reports()
                self._pages.clear_fault(METRICS)
        except (ErrorStatus, ValueError) as error:
            reports = self._do_without(error)
        except (UpstreamError, TimeoutError) as error:
            self.consecutive_failures += 1
            if self.consecutive_failures < MAX_CONSECUTIVE_FAILURES:
                raise
            return self._do_without(error)
        finally:
            pause_seconds = self._pause_after(size)
        self.consecutive_failures = 0
        if pause_seconds > FRESH_SECONDS:
            for report in reports.values():
                report.processed = None
        if not size:
            return {}
        return reports

    def _do_without(self, error: Exception) -> dict[int, Report]:
        cause = str(error) or "it does not answer in time"
        self._pages.note_fault(METRICS, f"{METRICS} is not used, so other clients' load is unknown: {cause}")
        return {}

    def _pause_after(self, size: int) -> float:
        """Put off the next scrape of a large page. Returns by how many seconds."""
        if size <= LARGE_PAGE_BYTES:
            self._large.discard(self)
            return 0.0
        self._large.add(self)
        seconds = size * len(self._large) / LARGE_BYTES_PER_SECOND
        self._next_at = time.monotonic() + seconds
        return seconds
