"""Which workers serve which models. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrouter.fleet.latency import ModelLatency
from kvrouter.fleet.worker import Worker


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
        self.version = 0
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
            worker.healthy = healthy
            self._rebuild()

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
