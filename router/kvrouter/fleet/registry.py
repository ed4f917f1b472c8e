"""Which workers serve which models. No I/O."""

import logging
from collections.abc import Sequence
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

from kvrouter.fleet.entry import Entry, Role
from kvrouter.fleet.latency import ModelLatency
from kvrouter.fleet.models import Model, Models, base_entry
from kvrouter.fleet.outlier_detection import OutlierDetection
from kvrouter.fleet.topology import Bandwidths, Place
from kvrouter.fleet.worker import Worker

__all__ = ["Model", "Registry", "base_entry"]

log = logging.getLogger("kvrouter.fleet")


class Registry:
    def __init__(self, workers: Sequence[Worker] = (), bandwidths: Bandwidths | None = None) -> None:
        self.workers: list[Worker] = []
        self.named: dict[str, Worker] = {}
        self._bandwidths = bandwidths
        self.models = Models()
        # For requests that name no model.
        self.any_model = Model("", {}, "", "", self.workers)
        self.spared: set[Worker] = set()
        self.cut_off: set[Worker] = set()  # prefillers from which every decoder is barred
        self.version = 0
        self.limited: set[Worker] = set()
        self._latencies: dict[str, ModelLatency] = {}
        self._nodes: dict[str, set[Worker]] = {}
        for worker in workers:
            self.add(worker)

    def names_of(self, base: str) -> list[str]:
        """The names under which a base model is served, without its adapters."""
        return self.models.names_of(base)

    def add(self, worker: Worker) -> None:
        self.workers.append(worker)
        self.named[worker.name] = worker
        self.models.add_worker(worker)
        self.describe(worker, worker.entry)

    def describe(self, worker: Worker, entry: Entry) -> None:
        worker.entry, worker.role = entry, entry.role
        place = Place(entry.node or urlsplit(entry.url).hostname or "", entry.zone)
        if worker not in self._nodes.get(place.node, ()):
            self._leave_node(worker)
            neighbours = self._nodes.setdefault(place.node, set())
            worker.transfers.uplink = next((other.transfers.uplink for other in neighbours), {})
            neighbours.add(worker)
        worker.transfers.place = place
        if worker.models:
            self.version += 1

    def _leave_node(self, worker: Worker) -> None:
        neighbours = self._nodes.get(worker.node, set())
        neighbours.discard(worker)
        if not neighbours:
            self._nodes.pop(worker.node, None)

    def remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        del self.named[worker.name]
        worker.healthy = False
        for other in self.workers:
            other.transfers.sources.lift(worker)
            del other.counters.transfers[worker.name]
        self._leave_node(worker)
        self.models.remove_worker(worker)
        self._follow_models()

    def bar(self, prefiller: Worker, decoder: Worker, now: float) -> None:
        if not decoder.transfers.is_barred(prefiller):
            log.warning(
                "%s cannot read KV from %s, so they are not paired for now", decoder.name, prefiller.name
            )
        decoder.transfers.sources.bar(prefiller, now)
        self.limited.add(prefiller)

    def set_models(self, worker: Worker, entries: list[dict[str, Any]]) -> None:
        if entries == worker.models:
            return
        worker.models = entries
        self.models.set_entries(worker, entries)
        if entries:
            base = base_entry(entries)["id"]
            worker.ledger.latency.model = self._latencies.setdefault(base, ModelLatency(self._bandwidths))
        self._follow_models()

    def set_healthy(self, worker: Worker, healthy: bool) -> None:
        if worker.healthy != healthy:
            if healthy:
                worker.outlier, worker.transfers.coordinates = OutlierDetection(), {}
                if any(other.healthy and other.in_flight for other in self.workers):
                    worker.outlier.start_slowly()
                    self.limited.add(worker)
            worker.healthy = healthy
            self.version += 1

    def eject(self, worker: Worker, cause: str) -> bool:
        """Take out a worker whose /health says nothing of its fault, unless it is its model's last."""
        if not worker.healthy or self.models[base_entry(worker.models)["id"]].workers == [worker]:
            return False
        log.warning("%s is ejected: %s", worker.name, cause)
        worker.outlier.ejected = cause
        worker.counters.ejections += 1
        self.set_healthy(worker, False)
        return True

    def cool_down(self, worker: Worker, now: float) -> None:
        worker.outlier.cool_down(now)
        self.limited.add(worker)

    def review(self, now: float) -> None:
        """Bring `spared` and `cut_off` up to date, which only `limited` workers can be in."""
        cut_off = set(filter(self._is_cut_off, self.limited))
        self.limited = cut_off | {worker for worker in self.limited if worker.outlier.limited(now)}
        spared = {worker for worker in self.limited if worker.outlier.spared(worker.in_flight, now)}
        self.version += (spared, cut_off) != (self.spared, self.cut_off)
        self.spared, self.cut_off = spared, cut_off

    def _is_cut_off(self, prefiller: Worker) -> bool:
        model = self.models.get(prefiller.cache.state.model, self.any_model)
        others = (each for each in model.listed_by if each.takes_requests and each is not prefiller)
        decoders = (each for each in others if each.role in (Role.DECODE, Role.ANY))
        first = next(decoders, None)
        return first is not None and all(
            each.transfers.is_barred(prefiller) for each in chain([first], decoders)
        )

    def _follow_models(self) -> None:
        self.version += 1
        bases = self.models.bases
        for base in self._latencies.keys() - bases.keys():
            del self._latencies[base]
        self.any_model.base = next(iter(bases)) if len(bases) == 1 else ""
