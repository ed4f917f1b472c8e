"""Which workers serve which models. No I/O."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrouter.fleet.latency import ModelLatency
from kvrouter.fleet.standing import Standing
from kvrouter.fleet.worker import Worker

log = logging.getLogger("kvrouter.fleet")


@dataclass(slots=True)
class Model:
    """A name that clients may ask for."""

    name: str
    entry: dict[str, Any]
    base: str  # the first name of the model underneath, which aliases and adapters share
    adapter: str
    workers: list[Worker] = field(default_factory=list)  # the healthy ones


class Registry:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self.models: dict[str, Model] = {}
        # For requests that name no model.
        self.any_model = Model("", {}, "", "")
        self.spared: set[Worker] = set()
        self.ejections: Counter[Worker] = Counter()
        self.version = 0
        self.limited: set[Worker] = set()
        self._latencies: dict[str, ModelLatency] = {}

    def set_models(self, worker: Worker, entries: list[dict[str, Any]]) -> None:
        changed = [entry["id"] for entry in entries] != [entry["id"] for entry in worker.models]
        worker.models = entries
        if changed:
            base = base_entry(entries)["id"]
            worker.ledger.latency.model = self._latencies.setdefault(base, ModelLatency())
            self._rebuild()

    def set_healthy(self, worker: Worker, healthy: bool) -> None:
        if worker.healthy != healthy:
            if healthy:
                worker.standing = Standing()
                if any(other.healthy and other.in_flight for other in self.workers):
                    worker.standing.start_slowly()
                    self.limited.add(worker)
            worker.healthy = healthy
            self._rebuild()

    def eject(self, worker: Worker, cause: str) -> bool:
        """Take out a worker whose /health says nothing of its fault, unless it is its model's last."""
        if not worker.healthy or len(self.models[base_entry(worker.models)["id"]].workers) == 1:
            return False
        log.warning("%s is ejected: %s", worker.name, cause)
        worker.standing.ejected = cause
        self.ejections[worker] += 1
        self.set_healthy(worker, False)
        return True

    def rest(self, worker: Worker, now: float) -> None:
        worker.standing.rest(now)
        self.limited.add(worker)

    def review(self, now: float) -> None:
        """Bring `spared` up to date."""
        self.limited = {worker for worker in self.limited if worker.standing.limited(now)}
        spared = {worker for worker in self.limited if worker.standing.spared(worker.in_flight, now)}
        self.version += spared != self.spared
        self.spared = spared

    def _rebuild(self) -> None:
        """A model whose workers are all down stays known: that is a 503, not a 404."""
        self.version += 1
        self.models = {}
        for worker in self.workers:
            for entry in worker.models:
                name, base = entry["id"], base_entry(worker.models)
                alias = not entry.get("parent") and entry.get("root", name) == base.get("root", base["id"])
                model = self.models.setdefault(name, Model(name, entry, base["id"], "" if alias else name))
                if worker.healthy:
                    model.workers.append(worker)
        bases = {model.base for model in self.models.values()}
        self._latencies = {base: latency for base, latency in self._latencies.items() if base in bases}
        healthy = [worker for worker in self.workers if worker.healthy]
        self.any_model = Model("", {}, bases.pop() if len(bases) == 1 else "", "", healthy)


def base_entry(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return next((entry for entry in entries if not entry.get("parent")), entries[0])
