"""Prometheus metrics. Labels are bounded: configured workers, the models they list, and HTTP statuses."""

from collections.abc import Iterator
from functools import lru_cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrouter.dispatch.dispatcher import Dispatcher
from kvrouter.fleet.ledger import Leg
from kvrouter.fleet.registry import Registry
from kvrouter.index.store import RedisStore
from kvrouter.scheduling.queue import Scheduler

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 30, 60, 120, 300)


class Metrics(Collector):
    """Requests are counted as they end. All else is read from its owner when Prometheus asks."""

    def __init__(
        self, fleet: Registry, scheduler: Scheduler, dispatcher: Dispatcher, store: RedisStore | None
    ) -> None:
        self._fleet, self._scheduler, self._dispatcher, self._store = fleet, scheduler, dispatcher, store
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        requests = Counter("kvrouter_requests", "Ended requests.", ["model", "status"], registry=registry)
        ttft, duration = (
            Histogram(f"kvrouter_{name}_seconds", text, ["model"], buckets=_SECONDS, registry=registry)
            for name, text in (
                ("time_to_first_token", "From arrival to the first chunk of a streamed answer."),
                ("request_duration", "From arrival to the end of a successful request."),
            )
        )
        # labels() takes a lock and checks its arguments on every call.
        self._series = lru_cache(maxsize=1024)(
            lambda model, status: (requests.labels(model, status), ttft.labels(model), duration.labels(model))
        )

    def count_request(self, model: str, status: int, ttft: float | None, duration: float) -> None:
        requests, ttfts, durations = self._series(model, status)
        requests.inc()
        if ttft is not None:
            ttfts.observe(ttft)
        if status == 200:
            durations.observe(duration)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("kvrouter_waiting_requests", "Requests held.", len(self._scheduler.waiting))
        yield CounterMetricFamily("kvrouter_retries", "Attempts after a failure.", self._dispatcher.retries)
        if self._store:
            yield GaugeMetricFamily(
                "kvrouter_redis_up", "1 if Redis answers.", self._store.status == "connected"
            )
        yield from self._workers()

    def _workers(self) -> tuple[Metric, ...]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"kvrouter_{name}", text, labels=["worker", *labels])

        def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"kvrouter_{name}", text, labels=["worker", *labels])

        up = gauge("worker_up", "1 if the worker takes requests.", "role")
        in_flight = gauge("worker_in_flight_requests", "This router's requests on the worker.")
        legs = counter("worker_dispatches", "Legs placed on the worker.", "leg")
        prompt = counter("worker_prompt_tokens", "Prompt tokens sent to be prefilled.")
        cached = counter("worker_predicted_cached_tokens", "Those that the index took to be cached.")
        blocks = gauge("index_blocks", "Blocks credited to the worker.", "tier")
        events = counter("kv_events", "KV events, and faults of their stream.", "outcome")
        for worker in self._fleet.workers:
            name = worker.name
            up.add_metric([name, worker.role], worker.healthy)
            in_flight.add_metric([name], len(worker.flights))
            prompt.add_metric([name], worker.prompt_tokens)
            cached.add_metric([name], worker.predicted_cached_tokens)
            for leg in Leg:
                legs.add_metric([name, leg], worker.dispatches[leg])
            for tier, count in worker.cache.sizes().items():
                blocks.add_metric([name, tier], count)
            for outcome, count in worker.cache.counts.items():
                events.add_metric([name, outcome], count)
        return up, in_flight, legs, prompt, cached, blocks, events
