"""Reads what a worker says of itself on /metrics, /v1/models and /kv_event_sources. No I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from kvrouter.index.events import EventSource

SCRAPE_SECONDS = 0.25
# A page of several hundred series is read several times a second, so only these lines are parsed.
_SERIES = re.compile(
    rb"\n(?:vllm:(num_requests_(?:running|waiting|waiting_by_reason)|(?:kv|gpu)_cache_usage_perc"
    rb"|cache_config_info|lora_requests_info|engine_sleep_state|(?:prompt|generation)_tokens_total"
    rb"|prefix_cache_(?:queries|hits)_total)|process_start_time_seconds)(\{.*\})? +(\S+)"
)
_ADAPTERS = re.compile(rb'(?:running|waiting)_lora_adapters="([^"]*)"')
_Series = tuple[bytes, bytes, bytes]  # a name, labels and a value
MAX_RANKS = 256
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
    adapters: Sequence[str] = ()  # in use, or waited for
    max_adapters: int | None = None


def read_metrics(page: bytes) -> Report:
    """Data-parallel ranks, which have a series each, are added up."""
    return _report(_SERIES.findall(b"\n" + page), 1)


def read_ranks(page: bytes) -> dict[int, Report]:
    """A report for each rank. Series of the whole server count for all."""
    by_rank: dict[int | None, list[_Series]] = {}
    for series in (found := _SERIES.findall(b"\n" + page)):
        by_rank.setdefault(_number(series[1], b"engine"), []).append(series)
    ranks = sorted(rank for rank in by_rank if rank is not None)[:MAX_RANKS]
    if len(ranks) < 2:
        return {ranks[0] if ranks else 0: _report(found, 1)}
    return {rank: _report(by_rank[rank] + by_rank.get(None, []), len(ranks)) for rank in ranks}


def _report(found: list[_Series], sharing: int) -> Report:
    report, usage, newest = Report(), [], -1.0
    for name, labels, text in found:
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
                report.capacity_tokens = blocks // sharing * (report.block_size or 0)
        elif name == b"num_requests_waiting_by_reason":
            report.deferred += int(value) if b'reason="deferred"' in labels else 0
        elif name == b"lora_requests_info":
            if value > newest:  # it is a timestamp, and old series stay
                lists = b",".join(_ADAPTERS.findall(labels)).decode(errors="replace")
                report.adapters = [each.strip() for each in lists.split(",") if each.strip()]
                newest, report.max_adapters = value, _number(labels, b"max_lora")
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


def read_event_sources(ranks: Any, worker_url: str) -> dict[int, EventSource]:
    """By data-parallel rank, for those that publish."""
    return {
        int(rank): event_source(config["endpoint"], config.get("replay_endpoint"), worker_url)
        for rank, config in (ranks.items() if isinstance(ranks, dict) else ())
        if isinstance(config, dict)
        and isinstance(config.get("endpoint"), str)
        and config.get("enable_kv_cache_events", True)
        and config.get("publisher", "zmq") == "zmq"
    }


def event_source(endpoint: str, replay_endpoint: object, worker_url: str, rank: int = 0) -> EventSource:
    """A rank adds its number to both ports."""

    def of_rank(text: str) -> str:
        return re.sub(r"(?<=:)\d+$", lambda port: str(int(port[0]) + rank), _reachable(text, worker_url))

    return EventSource(
        of_rank(endpoint), of_rank(replay_endpoint) if isinstance(replay_endpoint, str) else None
    )


def _reachable(endpoint: str, worker_url: str) -> str:
    """A worker names the address that it binds, which means something else here."""
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    if not endpoint.startswith("tcp://") or host not in _UNROUTABLE_HOSTS:
        return endpoint
    host = urlsplit(worker_url).hostname or host
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
