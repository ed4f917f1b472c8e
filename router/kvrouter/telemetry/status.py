"""What /ready and /status say."""

import time
from collections.abc import Sequence

from kvrouter.fleet.monitor import Monitor
from kvrouter.index.store import RedisStore
from kvrouter.prompt.reader import PromptReader
from kvrouter.scheduling.queue import Scheduler

# Readiness waits this long at most for what only improves placement.
WARM_UP_SECONDS = 10.0


class Status:
    def __init__(
        self,
        policy: str,
        monitors: Sequence[Monitor],
        prompts: PromptReader,
        scheduler: Scheduler,
        store: RedisStore | None,
    ) -> None:
        self._policy, self._monitors, self._prompts = policy, monitors, prompts
        self._scheduler, self._store = scheduler, store
        self._warm_by = time.monotonic() + WARM_UP_SECONDS

    def not_ready(self) -> str | None:
        up = [monitor for monitor in self._monitors if monitor.worker.healthy]
        if not up:
            return "No worker is up."
        if time.monotonic() < self._warm_by:
            if not all(monitor.probed.is_set() for monitor in self._monitors):
                return "Not every worker has been probed yet."
            if not all(monitor.feed.warm.is_set() for monitor in up):
                return "The index is loading."
            if self._prompts.loading:
                return "A tokenizer is loading."
            self._warm_by = 0.0
        return None

    def report(self) -> dict[str, object]:
        return {
            "ready": self.not_ready() is None,
            "policy": self._policy,
            "waiting_requests": len(self._scheduler.waiting),
            "redis": self._store.status if self._store else "not configured",
            "tokenizers": self._prompts.status(),
            "workers": [_worker(monitor) for monitor in self._monitors],
        }


def _worker(monitor: Monitor) -> dict[str, object]:
    worker = monitor.worker
    cache, ledger = worker.cache, worker.ledger
    return {
        "url": worker.name,
        "role": worker.role,
        "healthy": worker.healthy,
        "problem": monitor.problem,
        "models": [entry["id"] for entry in worker.models],
        "in_flight_requests": len(worker.flights),
        "foreign_requests": ledger.foreign_requests,
        "index": monitor.feed.status,
        "block_size": cache.state.block_size,
        "capacity_blocks": cache.capacity,
        "blocks": cache.sizes(),
        "events": dict(cache.counts),
        "prefill_tokens_per_second": round(1000 / ledger.latency.prefill(1000, 1000**2 / 2)),
        "step_seconds": round(worker.step_seconds(), 5),
    }
