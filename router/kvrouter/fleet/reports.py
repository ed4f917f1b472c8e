"""Reads what a worker says of itself on /metrics, /v1/models and /kv_event_sources. No I/O."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from kvrouter.index.events import EventSource

SCRAPE_SECONDS = 0.25
# A page of several hundred series is read several times a second, so only these lines are parsed.
_SERIES = re.compile(
    rb"\n(?:vllm:(num_requests_(?:running|waiting|waiting_by_reason)|(?:kv|gpu)_cache_usage_perc"
    rb"|cache_config_info|engine_sleep_state|(?:prompt|generation)_tokens_total"
    rb"|prefix_cache_(?:queries|hits)_total)|process_start_time_seconds)(\{.*\})? +(\S+)"
)
_UNROUTABLE_HOSTS = {"*", "0.0.0.0", "[::]", "::"}


@dataclass(slots=True)
class Report:
    running: int = 0
    waiting: int = 0
    kv_usage: float | None = None
    block_size: int | None = None
    capacity_tokens: int | None = None
    started: float | None = None
    deferred: int = 0  # of those waiting, for a KV transfer rather than for room
    caches_prefixes: bool = True
    asleep: bool = False
    # Counters, in tokens.
    processed: int | None = None
    cache_lookups: int = 0
    cache_hits: int = 0


def read_metrics(page: bytes) -> Report:
    """Data-parallel ranks, which have a series each, are added up."""
    report, usage = Report(), []
    for name, labels, text in _SERIES.findall(b"\n" + page):
        try:
            value = float(text)
        except ValueError:
            continue
        if not 0 <= value < 1e18:  # NaN too
            continue
        if name == b"num_requests_running":
            report.running += int(value)
        elif name == b"num_requests_waiting":
            report.waiting += int(value)
        elif name == b"cache_config_info":
            report.block_size = _number(labels, b"block_size")
            report.caches_prefixes = b'enable_prefix_caching="false"' not in labels.lower()
            # The size in tokens is this rank's, and right for hybrid models. The blocks are all ranks'.
            if tokens := _number(labels, b"kv_cache_size_tokens"):
                report.capacity_tokens = (report.capacity_tokens or 0) + tokens
            elif blocks := _number(labels, b"num_gpu_blocks"):
                report.capacity_tokens = blocks * (report.block_size or 0)
        elif name == b"num_requests_waiting_by_reason":
            report.deferred += int(value) if b'reason="deferred"' in labels else 0
        elif name == b"engine_sleep_state":
            report.asleep |= b'sleep_state="awake"' in labels and not value
        elif name.endswith(b"tokens_total"):
            report.processed = (report.processed or 0) + int(value)
        elif name == b"prefix_cache_queries_total":
            report.cache_lookups += int(value)
        elif name == b"prefix_cache_hits_total":
            report.cache_hits += int(value)
        elif name:
            usage.append(value)
        else:
            report.started = value
    report.kv_usage = sum(usage) / len(usage) if usage else None
    return report


def _number(labels: bytes, name: bytes) -> int | None:
    match = re.search(rb'[{,] ?%s="(\d+)"' % name, labels)
    return int(match[1]) if match else None


def read_models(listing: Any) -> list[dict[str, Any]]:
    entries = listing.get("data") if isinstance(listing, dict) else None
    if isinstance(entries, list):
        named = [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str)]
        if named:
            return named
    raise ValueError("/v1/models lists no model")


def read_event_sources(ranks: Any, worker_url: str) -> list[EventSource]:
    """One source for each data-parallel rank that publishes."""
    return [
        event_source(config["endpoint"], config.get("replay_endpoint"), worker_url)
        for config in (ranks.values() if isinstance(ranks, dict) else ())
        if isinstance(config, dict)
        and isinstance(config.get("endpoint"), str)
        and config.get("enable_kv_cache_events", True)
        and config.get("publisher", "zmq") == "zmq"
    ]


def event_source(endpoint: str, replay_endpoint: object, worker_url: str) -> EventSource:
    replay = _reachable(replay_endpoint, worker_url) if isinstance(replay_endpoint, str) else None
    return EventSource(_reachable(endpoint, worker_url), replay)


def _reachable(endpoint: str, worker_url: str) -> str:
    """A worker names the address that it binds, which means something else here."""
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    if not endpoint.startswith("tcp://") or host not in _UNROUTABLE_HOSTS:
        return endpoint
    host = urlsplit(worker_url).hostname or host
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
