"""A worker's /metrics, under vLLM's names."""

import time
from collections.abc import Iterator
from itertools import pairwise

from prometheus_client import CollectorRegistry, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvrouter_loadtest.engine import Engine, Sequence

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
_HISTOGRAMS = (
    "time_to_first_token",
    "inter_token_latency",
    "e2e_request_latency",
    "request_queue_time",
    "request_prefill_time",
    "request_decode_time",
)


class WorkerMetrics(Collector):
    def __init__(self, engine: Engine, model_name: str, speed: float) -> None:
        self._engine = engine
        self._speed = speed
        self._labels = {"engine": "0", "model_name": model_name}
        self._started = time.time()
        self._generated = 0
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._histograms = [
            Histogram(
                f"vllm:{name}_seconds", "", self._labels, registry=self._registry, buckets=_BUCKETS
            ).labels(**self._labels)
            for name in _HISTOGRAMS
        ]

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def observe(self, finished: Sequence) -> None:
        times, arrived, scheduled = finished.token_times, finished.arrived_at, finished.scheduled_at
        self._generated += len(times)
        if scheduled is None or not times:
            return
        first, last = times[0], times[-1]
        gaps = [later - earlier for earlier, later in pairwise(times)]
        samples = (
            [first - arrived],
            gaps,
            [last - arrived],
            [scheduled - arrived],
            [first - scheduled],
            [last - first],
        )
        for histogram, values in zip(self._histograms, samples, strict=True):
            for seconds in values:
                histogram.observe(seconds / self._speed)

    def collect(self) -> Iterator[Metric]:
        engine, counters, config = self._engine, self._engine.counters, self._engine.config
        yield GaugeMetricFamily("process_start_time_seconds", "", self._started)
        cache = {
            "block_size": str(config.block_size),
            "enable_prefix_caching": "True",
            "engine": "0",
            "num_gpu_blocks": str(config.num_blocks),
        }
        info = GaugeMetricFamily("vllm:cache_config_info", "", labels=list(cache))
        info.add_metric(list(cache.values()), 1)
        yield info

        gauges = {
            "num_requests_running": engine.num_running,
            "num_requests_waiting": engine.num_waiting,
            "kv_cache_usage_perc": engine.kv_usage,
        }
        for name, value in gauges.items():
            yield self._family(GaugeMetricFamily, name, value)
        reasons = {"capacity": engine.num_waiting - engine.num_pulling, "deferred": engine.num_pulling}
        yield self._split(GaugeMetricFamily, "num_requests_waiting_by_reason", "reason", reasons)
        states = {"awake": 1, "weights_offloaded": 0, "discard_all": 0}
        yield self._split(GaugeMetricFamily, "engine_sleep_state", "sleep_state", states)

        sources = {
            "local_compute": counters.computed_tokens,
            "local_cache_hit": counters.hit_tokens,
            "external_kv_transfer": counters.pulled_tokens,
        }
        yield self._split(CounterMetricFamily, "prompt_tokens_by_source", "source", sources)
        totals = {
            "prompt_tokens": sum(sources.values()),
            "generation_tokens": self._generated,
            "prefix_cache_queries": sum(sources.values()),
            "prefix_cache_hits": counters.hit_tokens,
            "external_prefix_cache_queries": counters.computed_tokens + counters.pulled_tokens,
            "external_prefix_cache_hits": counters.pulled_tokens,
            "num_preemptions": counters.preemptions,
            "nixl_num_failed_transfers": counters.failed_pulls,
            "nixl_num_kv_expired_reqs": counters.expired_pins,
        }
        for name, value in totals.items():
            yield self._family(CounterMetricFamily, name, value)

    def _family(self, kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, value: float) -> Metric:
        family = kind(f"vllm:{name}", "", labels=list(self._labels))
        family.add_metric(list(self._labels.values()), value)
        return family

    def _split(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        label: str,
        values: dict[str, int],
    ) -> Metric:
        family = kind(f"vllm:{name}", "", labels=[*self._labels, label])
        for part, value in values.items():
            family.add_metric([*self._labels.values(), part], value)
        return family
