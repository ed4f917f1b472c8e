"""Prometheus metrics. Labels are bounded: the fleet's workers, the models they list, and HTTP statuses."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrouter.dispatch.dispatcher import Dispatcher
from kvrouter.fleet.ledger import Leg
from kvrouter.fleet.servers import Servers
from kvrouter.index.redis_link import RedisLink
from kvrouter.scheduling.gossip import Gossip
from kvrouter.scheduling.queue import Scheduler

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 30, 60, 120, 300)


class _Histograms:
    """By model."""

    def __init__(self) -> None:
        self._counts: dict[str, list[float]] = {}  # for each bucket, and last the sum

    def observe(self, model: str, seconds: float) -> None:
        counts = self._counts.get(model) or self._counts.setdefault(model, [0] * (len(_SECONDS) + 2))
        counts[bisect_left(_SECONDS, seconds)] += 1
        counts[-1] += seconds

    def family(self, name: str, text: str) -> Metric:
        family = HistogramMetricFamily(f"kvrouter_{name}_seconds", text, labels=["model"])
        bounds = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]
        for model, counts in self._counts.items():
            family.add_metric([model], list(zip(bounds, accumulate(counts), strict=False)), counts[-1])
        return family


class Metrics(Collector):
    """Requests are counted as they end. All else is read from its owner when Prometheus asks."""

    def __init__(
        self,
        servers: Servers,
        scheduler: Scheduler,
        dispatcher: Dispatcher,
        gossip: Gossip | None,
        redis: RedisLink | None,
        waiting_bytes: Callable[[], int],
    ) -> None:
        self._redis, self._waiting_bytes = redis, waiting_bytes
        self._servers, self._scheduler = servers, scheduler
        self._dispatcher, self._gossip = dispatcher, gossip
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        # prometheus_client's own counters take a lock for every number.
        self._requests: Counter[tuple[str, int]] = Counter()
        self._ttfts, self._durations = _Histograms(), _Histograms()
        registry.register(self)

    def count_request(self, model: str, status: int, ttft: float | None, duration: float) -> None:
        self._requests[model, status] += 1
        if ttft is not None:
            self._ttfts.observe(model, ttft)
        if status == 200:
            self._durations.observe(model, duration)

    def page(self) -> bytes:
        return generate_latest(self.registry)

    async def exposition(self) -> bytes:
        return self.page()

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("kvrouter_requests", "Ended requests.", labels=["model", "status"])
        for (model, status), count in self._requests.items():
            requests.add_metric([model, str(status)], count)
        yield requests
        yield self._ttfts.family(
            "time_to_first_token", "From arrival to the first chunk of a streamed answer."
        )
        yield self._durations.family("request_duration", "From arrival to the end of a successful request.")
        yield GaugeMetricFamily("kvrouter_waiting_requests", "Requests held.", len(self._scheduler.waiting))
        yield GaugeMetricFamily("kvrouter_waiting_bytes", "Of open requests' bodies.", self._waiting_bytes())
        retries = self._dispatcher.retries
        for name, text, value in (
            ("retries", "Attempts after a failure.", retries.made),
            ("retries_denied", "Retries that the budget did not allow.", retries.denied),
            (
                "policy_failures",
                "Decisions for which the policy was bypassed.",
                self._scheduler.policy_failures,
            ),
        ):
            yield CounterMetricFamily(f"kvrouter_{name}", text, value)
        broken = CounterMetricFamily(
            "kvrouter_broken_streams", "Streams that lost their worker.", labels=["outcome"]
        )
        for outcome, count in self._dispatcher.broken_streams.items():
            broken.add_metric([outcome], count)
        yield broken
        if self._redis:
            yield GaugeMetricFamily(
                "kvrouter_redis_up", "1 if Redis answers.", self._redis.status == "connected"
            )
        if gossip := self._gossip:
            yield GaugeMetricFamily("kvrouter_peers", "Other replicas heard from.", len(gossip.peers))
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
        ejections = counter("worker_ejections", "Times that it was taken out for how its requests fared.")
        findings = counter("index_disagreements", "Lasting ones between the index and the worker.", "cause")
        writer = gauge("index_writer", "1 if this replica stores the worker's blocks in Redis.")
        busy = counter("worker_prefill_seconds", "Predicted time of the prefills sent to it.", "role")
        backlog = gauge("worker_prefill_backlog_seconds", "Prefill that is queued on it.", "role")
        memory = gauge("worker_kv_usage_ratio", "Of its KV memory, what its requests need.", "role")
        step = gauge("worker_step_seconds", "Predicted time of a decode step at its load.", "role")
        barred = gauge("worker_barred_sources", "Prefillers from which it failed to read KV.")
        for _, rank in self._servers.ranks():
            worker, name = rank.worker, rank.worker.name
            busy.add_metric([name, worker.role], worker.prefill_seconds_total)
            backlog.add_metric([name, worker.role], worker.backlog_seconds())
            memory.add_metric([name, worker.role], 1 - worker.free_kv_tokens / worker.kv_tokens)
            step.add_metric([name, worker.role], worker.step_seconds())
            barred.add_metric([name], len(worker.sources.barred(time.monotonic())))
            ejections.add_metric([name], worker.ejections)
            writer.add_metric([name], rank.feed.writing)
            for finding, count in rank.findings.items():
                findings.add_metric([name, finding.name.lower()], count)
            up.add_metric([name, worker.role], worker.healthy and not worker.entry.draining)
            in_flight.add_metric([name], worker.own_requests)
            prompt.add_metric([name], worker.prompt_tokens)
            cached.add_metric([name], worker.predicted_cached_tokens)
            for leg in Leg:
                legs.add_metric([name, leg], worker.dispatches[leg])
            for tier, count in worker.cache.sizes().items():
                blocks.add_metric([name, tier], count)
            for outcome, count in worker.cache.counts.items():
                events.add_metric([name, outcome], count)
        return (
            up,
            in_flight,
            legs,
            prompt,
            cached,
            blocks,
            events,
            ejections,
            findings,
            writer,
            busy,
            backlog,
            memory,
            step,
            barred,
        )
