"""Scrapes one server's /metrics, at a bounded cost however large the page is."""

import time

from kvrouter.fleet.pages import LARGE_PAGE_BYTES, ErrorStatus, Pages, TooLarge
from kvrouter.http.errors import UpstreamError
from kvrouter.vllm.reports import MetricsPage, Report

PATH = "/metrics"
MAX_PAGE_BYTES = 64 << 20
# Of all large pages together. Each is scraped as much less often as that takes.
LARGE_BYTES_PER_SECOND = 4 << 20
# After this many in a row, the server is used without its page.
MAX_FAILURES = 3
# Counters that are read less often than this cannot show that an engine hangs.
FRESH_SECONDS = 2.0


class Scraper:
    def __init__(self, pages: Pages, large: set["Scraper"]) -> None:
        """`large` is shared by all scrapers: those whose last page was large."""
        self.failures = 0
        self._pages = pages
        self._large = large
        self._cools_until = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._cools_until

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
                await self._pages.read(PATH, MAX_PAGE_BYTES, take)
            except TooLarge as error:
                # vLLM's page grows at its end, with the adapters, so its beginning is still of use.
                reports = page.reports()
                self._pages.note_fault(PATH, f"only the beginning of {PATH} is read: {error}")
            else:
                page.feed(b"\n")
                reports = page.reports()
                self._pages.note_sound(PATH)
        except (ErrorStatus, ValueError) as error:
            reports = self._do_without(error)
        except (UpstreamError, TimeoutError) as error:
            self.failures += 1
            if self.failures < MAX_FAILURES:
                raise
            return self._do_without(error)
        finally:
            rest_seconds = self._rest(size)
        self.failures = 0
        if rest_seconds > FRESH_SECONDS:
            for report in reports.values():
                report.processed = None
        return reports if size else {}

    def _do_without(self, error: Exception) -> dict[int, Report]:
        cause = str(error) or "it does not answer in time"
        self._pages.note_fault(PATH, f"{PATH} is not used, so other clients' load is unknown: {cause}")
        return {}

    def _rest(self, size: int) -> float:
        if size <= LARGE_PAGE_BYTES:
            self._large.discard(self)
            return 0.0
        self._large.add(self)
        seconds = size * len(self._large) / LARGE_BYTES_PER_SECOND
        self._cools_until = time.monotonic() + seconds
        return seconds
