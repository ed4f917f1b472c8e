"""Which workers serve which models. No I/O."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

from kvrouter.fleet.entry import Entry, Role
from kvrouter.fleet.latency import ModelLatency
from kvrouter.fleet.standing import Standing
from kvrouter.fleet.topology import Bandwidths, Place
from kvrouter.fleet.worker import Worker

log = logging.getLogger("kvrouter.fleet")


@dataclass(slots=True)
class Model:
    """A name that clients may ask for."""

    name: str
    entry: dict[str, Any]
    base: str  # the first name of the model underneath, which aliases and adapters share
    adapter: str
    workers: list[Worker] = field(default_factory=list)  # those that take requests


class Registry:
    def __init__(self, workers: Sequence[Worker] = (), bandwidths: Bandwidths | None = None) -> None:
        self.workers: list[Worker] = []
        self.named: dict[str, Worker] = {}
        self._bandwidths = bandwidths
        self.models: dict[str, Model] = {}
        # For requests that name no model.
        self.any_model = Model("", {}, "", "")
        self.spared: set[Worker] = set()
        self.cut_off: set[Worker] = set()  # prefillers from which every decoder is barred
        self.version = 0
        self.limited: set[Worker] = set()
        self._latencies: dict[str, ModelLatency] = {}
        for worker in workers:
            self.add(worker)

    def add(self, worker: Worker) -> None:
        self.workers.append(worker)
        self.named[worker.name] = worker
        self.describe(worker, worker.entry)

    def describe(self, worker: Worker, entry: Entry) -> None:
        worker.entry, worker.role = entry, entry.role
        place = Place(entry.node or urlsplit(entry.url).hostname or "", entry.zone)
        worker.uplink = next((other.uplink for other in self.workers if other.node == place.node), {})
        worker.place = place
        if worker.models:
            self._rebuild()

    def remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        del self.named[worker.name]
        worker.healthy = False
        for other in self.workers:
            other.sources.lift(worker)
            del other.transfers[worker.name]
        self._rebuild()

    def bar(self, prefiller: Worker, decoder: Worker, now: float) -> None:
        if not decoder.is_barred(prefiller):
            log.warning(
                "%s cannot read KV from %s, so they are not paired for now", decoder.name, prefiller.name
            )
        decoder.sources.bar(prefiller, now)
        self.limited.add(prefiller)

    def set_models(self, worker: Worker, entries: list[dict[str, Any]]) -> None:
        changed = [entry["id"] for entry in entries] != [entry["id"] for entry in worker.models]
        worker.models = entries
        if changed:
            base = base_entry(entries)["id"]
            worker.ledger.latency.model = self._latencies.setdefault(base, ModelLatency(self._bandwidths))
            self._rebuild()

    def set_healthy(self, worker: Worker, healthy: bool) -> None:
        if worker.healthy != healthy:
            if healthy:
                worker.standing, worker.coordinates = Standing(), {}
                if any(other.healthy and other.in_flight for other in self.workers):
                    worker.standing.start_slowly()
                    self.limited.add(worker)
            worker.healthy = healthy
            self._rebuild()

    def eject(self, worker: Worker, cause: str) -> bool:
        """Take out a worker whose /health says nothing of its fault, unless it is its model's last."""
        if not worker.healthy or self.models[base_entry(worker.models)["id"]].workers == [worker]:
            return False
        log.warning("%s is ejected: %s", worker.name, cause)
        worker.standing.ejected = cause
        worker.ejections += 1
        self.set_healthy(worker, False)
        return True

    def rest(self, worker: Worker, now: float) -> None:
        worker.standing.rest(now)
        self.limited.add(worker)

    def review(self, now: float) -> None:
        """Bring `spared` and `cut_off` up to date, which only `limited` workers can be in."""
        cut_off = set(filter(self._is_cut_off, self.limited))
        self.limited = cut_off | {worker for worker in self.limited if worker.standing.limited(now)}
        spared = {worker for worker in self.limited if worker.standing.spared(worker.in_flight, now)}
        self.version += (spared, cut_off) != (self.spared, self.cut_off)
        self.spared, self.cut_off = spared, cut_off

    def _is_cut_off(self, prefiller: Worker) -> bool:
        model = self.models.get(prefiller.cache.state.model, self.any_model)
        decoders = (
            each for each in model.workers if each.role in (Role.DECODE, Role.ANY) and each is not prefiller
        )
        first = next(decoders, None)
        return first is not None and all(each.is_barred(prefiller) for each in chain([first], decoders))

    def _rebuild(self) -> None:
        """A model whose workers are all down stays known: that is a 503, not a 404."""
        self.version += 1
        self.models = {}
        for worker in self.workers:
            for entry in worker.models:
                name, base = entry["id"], base_entry(worker.models)
                alias = not entry.get("parent") and entry.get("root", name) == base.get("root", base["id"])
                model = self.models.setdefault(name, Model(name, entry, base["id"], "" if alias else name))
                if worker.healthy and not worker.entry.draining:
                    model.workers.append(worker)
        bases = {model.base for model in self.models.values()}
        self._latencies = {base: latency for base, latency in self._latencies.items() if base in bases}
        healthy = [worker for worker in self.workers if worker.healthy and not worker.entry.draining]
        self.any_model = Model("", {}, bases.pop() if len(bases) == 1 else "", "", healthy)


def base_entry(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return next((entry for entry in entries if not entry.get("parent")), entries[0])
