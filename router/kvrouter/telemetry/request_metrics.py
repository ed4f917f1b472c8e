"""Counts of ended requests. They are plain numbers: prometheus_client's own take a lock for each."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrouter.dispatch.pace import GAP_SECONDS
from kvrouter.telemetry.journal import Record

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 30, 60, 120, 300)


class Histograms:
    """By model."""

    def __init__(self, name: str, text: str, bounds: Sequence[float]) -> None:
        self._name, self._text, self._bounds = name, text, bounds
        self._counts: dict[str, list[float]] = {}

    def counts(self, model: str) -> list[float]:
        """For each bucket, and last the sum."""
        return self._counts.get(model) or self._counts.setdefault(model, [0] * (len(self._bounds) + 2))

    def observe(self, model: str, seconds: float) -> None:
        counts = self.counts(model)
        counts[bisect_left(self._bounds, seconds)] += 1
        counts[-1] += seconds

    def family(self) -> Metric:
        family = HistogramMetricFamily(f"kvrouter_{self._name}_seconds", self._text, labels=["model"])
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        for model, counts in self._counts.items():
            family.add_metric([model], list(zip(bounds, accumulate(counts), strict=False)), counts[-1])
        return family


class RequestMetrics(Collector):
    def __init__(self) -> None:
        self.gaps = Histograms("inter_token_latency", "Between the chunks of a streamed answer.", GAP_SECONDS)
        self._ttfts = Histograms("time_to_first_token", "From arrival to a stream's first chunk.", _SECONDS)
        self._durations = Histograms("request_duration", "From arrival to a successful end.", _SECONDS)
        self._requests: Counter[tuple[str, int, bool | None]] = Counter()

    def count(self, record: Record) -> None:
        model = record.model
        self._requests[model, record.status, record.met_slo] += 1
        if record.ttft_seconds is not None:
            self._ttfts.observe(model, record.ttft_seconds)
        if record.status == 200:
            self._durations.observe(model, record.duration_seconds)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "kvrouter_requests", "Ended requests.", labels=["model", "status", "slo"]
        )
        for (model, status, met), count in self._requests.items():
            requests.add_metric(
                [model, str(status), {True: "met", False: "missed", None: "none"}[met]], count
            )
        yield requests
        yield from (each.family() for each in (self._ttfts, self.gaps, self._durations))
