"""Makes the metrics of a router's processes read as one router's."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

TIMEOUT_SECONDS = 5.0
# Every process sees the same of these. All others are added up.
_ALIKE = {
    *(
        f"kvrouter_{name}"
        for name in ("worker_up", "index_blocks", "kv_events", "redis_up", "other_replicas")
    ),
    *(
        f"kvrouter_worker_{name}"
        for name in ("prefill_backlog_seconds", "kv_usage_ratio", "step_seconds", "barred_prefillers")
    ),
    *(f"kvrouter_worker_cache_{name}_tokens" for name in ("lookup", "hit")),
    *("process_start_time_seconds", "process_max_fds"),
}


class SiblingMetrics:
    def __init__(self, own: Callable[[], bytes], own_path: str, other_paths: Sequence[str]) -> None:
        self._own, self._own_path, self._other_paths = own, own_path, other_paths

    async def run(self) -> None:
        def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(self._own())
            writer.close()

        async with await asyncio.start_unix_server(answer, self._own_path) as server:
            await server.serve_forever()

    async def exposition(self) -> bytes:
        """Raises OSError rather than let counters seem to go back."""
        async with asyncio.timeout(TIMEOUT_SECONDS):
            pages = [self._own(), *[await _read(path) for path in self._other_paths]]
        return await asyncio.to_thread(generate_latest, _Merged(pages))


async def _read(path: str) -> bytes:
    reader, writer = await asyncio.open_unix_connection(path)
    try:
        return await reader.read()
    finally:
        writer.close()


class _Merged(Collector):
    def __init__(self, pages: list[bytes]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, tuple[Metric, dict[object, Sample]]] = {}
        for page in self._pages:
            for family in text_string_to_metric_families(page.decode()):
                _, samples = merged.setdefault(family.name, (family, {}))
                for sample in family.samples:
                    known = samples.get(series := (sample.name, *sample.labels.items()))
                    values = sample.value, known.value if known else 0
                    samples[series] = sample._replace(
                        value=max(values) if family.name in _ALIKE else sum(values)
                    )
        for family, samples in merged.values():
            family.samples = list(samples.values())
            yield family
