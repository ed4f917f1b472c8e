"""Reads what a worker says of itself on /metrics, /v1/models and /kv_event_sources. No I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from kvrouter.vllm.kv_events import EventSource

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
# A server may name the ranks of its whole group.
MAX_SOURCES = 4096
# Of the series above. A rank has about a dozen.
MAX_SERIES = 8192
MAX_LINE_BYTES = 1 << 20
MAX_BLOCK_SIZE = 1 << 20
MAX_CAPACITY_TOKENS = 1 << 32
MAX_REQUESTS = 1_000_000
MAX_ADAPTERS = 10_000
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


class MetricsPage:
    """Reads a page piece by piece, and keeps little of it. Its methods raise ValueError past a limit."""

    def __init__(self) -> None:
        self._rest = b"\n"  # the line that has not ended yet
        self._by_rank: dict[int | None, list[_Series]] = {}
        self._count = 0
        # vLLM adds a series for each set of adapters that it has ever run. Only the newest counts.
        self._adapters: dict[int | None, tuple[float, _Series]] = {}

    def feed(self, piece: bytes) -> None:
        text = self._rest + piece
        end = text.rfind(b"\n")
        self._rest = text[end:]
        if len(self._rest) > MAX_LINE_BYTES:
            raise ValueError(f"a line is over {MAX_LINE_BYTES >> 20} MiB")
        for series in _SERIES.findall(text, 0, end):
            self._keep(series)
        if self._count + len(self._adapters) > MAX_SERIES:
            raise ValueError(f"it has over {MAX_SERIES:,} series of load and cache")

    def _keep(self, series: _Series) -> None:
        name, labels, text = series
        rank = _number(labels, b"engine") if b"engine=" in labels else None
        if name != b"lora_requests_info":
            self._by_rank.setdefault(rank, []).append(series)
            self._count += 1
        elif (time := _value(text)) is not None:
            newest = self._adapters.get(rank)
            if newest is None or time > newest[0]:
                self._adapters[rank] = (time, series)

    def reports(self) -> dict[int, Report]:
        """One for each rank, from the lines that have ended. Series of the whole server count for all."""
        by_rank = {rank: list(found) for rank, found in self._by_rank.items()}
        for rank, (_, series) in self._adapters.items():
            by_rank.setdefault(rank, []).append(series)
        shared = by_rank.pop(None, [])
        ranks = sorted(rank for rank in by_rank if rank is not None) or [0]
        if len(ranks) > MAX_RANKS:
            raise ValueError(f"it shows over {MAX_RANKS} ranks")
        if len(ranks) * len(shared) > MAX_SERIES:
            raise ValueError(f"it has over {MAX_SERIES:,} series of load and cache")
        return {rank: _checked(_report(by_rank.get(rank, []) + shared, len(ranks))) for rank in ranks}


def _checked(report: Report) -> Report:
    for what, value, limit in (
        ("block size", report.block_size, MAX_BLOCK_SIZE),
        ("cache size in tokens", report.capacity_tokens, MAX_CAPACITY_TOKENS),
        ("number of requests", report.running + report.waiting, MAX_REQUESTS),
        ("number of adapters", max(len(report.adapters), report.max_adapters or 0), MAX_ADAPTERS),
    ):
        if value is not None and value > limit:
            raise ValueError(f"its {what} is over {limit:,}")
    return report


def _value(text: bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value < 1e18 else None  # nor NaN


def _report(found: list[_Series], sharing: int) -> Report:
    report, usage, newest = Report(), [], -1.0
    for name, labels, text in found:
        if (value := _value(text)) is None:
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
    match = re.search(rb'[{,] ?%s="(\d{1,99})"' % name, labels)
    return int(match[1]) if match else None


def read_models(listing: Any) -> list[dict[str, Any]]:
    entries = listing.get("data") if isinstance(listing, dict) else None
    if isinstance(entries, list):
        named = [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str)]
        if named:
            return named
    raise ValueError("/v1/models lists no model")


def read_event_sources(ranks: Any, worker_url: str) -> dict[int, EventSource]:
    """By data-parallel rank, for those that publish. Raises ValueError."""
    if isinstance(ranks, dict) and len(ranks) > MAX_SOURCES:
        raise ValueError(f"it names over {MAX_SOURCES:,} ranks")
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
