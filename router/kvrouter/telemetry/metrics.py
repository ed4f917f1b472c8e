"""Prometheus metrics. Labels are bounded: the fleet's workers, the models they list, and HTTP statuses."""

import time
from collections.abc import Callable, Iterator
from itertools import chain

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvrouter.dispatch.dispatcher import Dispatcher
from kvrouter.fleet.flight import Leg
from kvrouter.fleet.servers import Servers
from kvrouter.index.audit import Finding
from kvrouter.index.redis_link import RedisLink
from kvrouter.scheduling.gossip import Gossip
from kvrouter.scheduling.queue import Scheduler
from kvrouter.telemetry.exposition import render
from kvrouter.telemetry.observer import Observer

# These start at zero, since rate() misses a series' first value.
_EVENT_FAULTS = ("gap", "unreadable", "restart", "resync")


class Metrics:
    """All but the counts of requests is read from its owner when Prometheus asks."""

    def __init__(
        self,
        observer: Observer,
        servers: Servers,
        scheduler: Scheduler,
        dispatcher: Dispatcher,
        gossip: Gossip | None,
        redis: RedisLink | None,
        open_bytes: Callable[[], int],
    ) -> None:
        self._redis, self._open_bytes = redis, open_bytes
        self._servers, self._scheduler = servers, scheduler
        self._dispatcher, self._gossip = dispatcher, gossip
        self._observer = observer
        self._process = ProcessCollector(registry=None)

    async def exposition(self, accept: str) -> tuple[str, bytes]:
        state = [*self._process.collect(), *self._state()]
        return await render(chain(self._observer.metrics.snapshot(), state), accept)

    def _state(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("kvrouter_waiting_requests", "Requests held.", len(self._scheduler.waiting))
        yield GaugeMetricFamily("kvrouter_open_bytes", "Of open requests' bodies.", self._open_bytes())
        retries = self._dispatcher.retries
        for name, text, value in (
            ("retries", "Attempts after a failure.", retries.made),
            ("retries_denied", "Retries that the budget did not allow.", retries.budget.denied),
            ("unrecorded_requests", "Requests missing from --record.", self._observer.unrecorded_requests),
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
            yield GaugeMetricFamily(
                "kvrouter_other_replicas", "Other replicas heard from.", len(gossip.peers)
            )
        yield from self._workers()

    def _workers(self) -> list[Metric]:
        families: list[Metric] = []

        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            families.append(family := GaugeMetricFamily(f"kvrouter_{name}", text, labels=["worker", *labels]))
            return family

        def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
            families.append(
                family := CounterMetricFamily(f"kvrouter_{name}", text, labels=["worker", *labels])
            )
            return family

        up = gauge("worker_up", "1 if the worker takes requests.", "role")
        in_flight = gauge("worker_in_flight_requests", "This router's requests on the worker.")
        legs = counter("worker_dispatches", "Legs placed on the worker.", "leg")
        prompt = counter("worker_prompt_tokens", "Prompt tokens sent to it, on any leg.")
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
        barred = gauge("worker_barred_prefillers", "Prefillers from which it failed to read KV.")
        lookups = counter(
            "worker_cache_lookup_tokens", "Prompt tokens that it has looked up, by its own count."
        )
        hits = counter("worker_cache_hit_tokens", "Those that it found.")
        transfers = counter(
            "worker_transfers", "Requests that it was to decode after a transfer.", "prefiller"
        )
        for _, rank in self._servers.ranks():
            worker, name = rank.worker, rank.worker.name
            busy.add_metric([name, worker.role], worker.counters.prefill_seconds)
            backlog.add_metric([name, worker.role], worker.backlog_seconds())
            memory.add_metric([name, worker.role], 1 - worker.free_kv_tokens / worker.kv_tokens)
            step.add_metric([name, worker.role], worker.step_seconds())
            barred.add_metric([name], len(worker.transfers.sources.barred(time.monotonic())))
            lookups.add_metric([name], worker.report.cache_lookups)
            hits.add_metric([name], worker.report.cache_hits)
            for prefiller, count in worker.counters.transfers.items():
                transfers.add_metric([name, prefiller], count)
            ejections.add_metric([name], worker.counters.ejections)
            writer.add_metric([name], rank.feed.writing)
            for finding in Finding:
                findings.add_metric([name, finding.name.lower()], rank.findings[finding])
            up.add_metric([name, worker.role], worker.healthy and not worker.entry.draining)
            in_flight.add_metric([name], worker.ledger.own_requests)
            prompt.add_metric([name], worker.audit.totals[0])
            cached.add_metric([name], worker.audit.totals[1])
            for leg in Leg:
                legs.add_metric([name, leg], worker.counters.legs[leg])
            for tier, count in worker.cache.sizes().items():
                blocks.add_metric([name, tier], count)
            for outcome, count in (dict.fromkeys(_EVENT_FAULTS, 0) | dict(worker.cache.counts)).items():
                events.add_metric([name, outcome], count)
        return families
