"""Which workers serve which models. No I/O."""

import logging
from collections.abc import Sequence
from urllib.parse import urlsplit

from kvrouter.fleet.entry import Entry, Role
from kvrouter.fleet.latency import ModelLatency
from kvrouter.fleet.models import Model, Models, base_model_of
from kvrouter.fleet.outlier_detection import OutlierDetection
from kvrouter.fleet.topology import Bandwidths, Place
from kvrouter.fleet.worker import Worker
from kvrouter.vllm.models import ModelCard

log = logging.getLogger("kvrouter.fleet")


class Registry:
    def __init__(self, workers: Sequence[Worker] = (), bandwidths: Bandwidths | None = None) -> None:
        self.workers: list[Worker] = []
        self.named: dict[str, Worker] = {}
        self._bandwidths = bandwidths
        self.models = Models()
        # For requests that name no model.
        self.any_model = Model("", {}, "", "", self.workers)
        self.version = 0  # it grows whenever a request's candidates may have changed
        # In slow start or a cool-down, or after a failed transfer. Only these can be in the next two sets.
        self.recovering: set[Worker] = set()
        self.deprioritized: set[Worker] = set()  # they get a request only if no other worker can take it
        self.unreachable_prefillers: set[Worker] = set()  # every decoder is barred from them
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
        worker.entry = entry
        worker.role = entry.role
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
        self.recovering.add(prefiller)

    def set_models(self, worker: Worker, cards: list[ModelCard]) -> None:
        if cards == worker.models:
            return
        worker.models = cards
        self.models.set_cards(worker, cards)
        if cards:
            base = base_model_of(worker)
            worker.ledger.latency.model = self._latencies.setdefault(base, ModelLatency(self._bandwidths))
        self._follow_models()

    def set_healthy(self, worker: Worker, healthy: bool) -> None:
        if worker.healthy == healthy:
            return
        if healthy:
            worker.outlier = OutlierDetection()
            worker.transfers.coordinates = {}
            fleet_is_busy = any(other.healthy and other.in_flight for other in self.workers)
            if fleet_is_busy:
                worker.outlier.begin_slow_start()
                self.recovering.add(worker)
        worker.healthy = healthy
        self.version += 1

    def eject(self, worker: Worker, cause: str) -> bool:
        """Take out a worker whose /health says nothing of its fault, unless it is its model's last."""
        if not worker.healthy or self.models[base_model_of(worker)].workers == [worker]:
            return False
        log.warning("%s is ejected: %s", worker.name, cause)
        worker.outlier.ejected = cause
        worker.counters.ejections += 1
        self.set_healthy(worker, False)
        return True

    def cool_down(self, worker: Worker, now: float) -> None:
        worker.outlier.cool_down(now)
        self.recovering.add(worker)

    def update_recovering(self, now: float) -> None:
        """Bring `recovering`, `deprioritized` and `unreachable_prefillers` up to date."""
        for worker in self.recovering:
            worker.outlier.advance(now)
        unreachable = {worker for worker in self.recovering if self._is_unreachable(worker)}
        self.recovering = {worker for worker in self.recovering if worker.outlier.is_recovering(now)}
        self.recovering |= unreachable
        deprioritized = {worker for worker in self.recovering if self._is_deprioritized(worker, now)}
        if deprioritized != self.deprioritized or unreachable != self.unreachable_prefillers:
            self.deprioritized = deprioritized
            self.unreachable_prefillers = unreachable
            self.version += 1

    def expire_reports(self, now: float) -> None:
        for worker in self.workers:
            worker.ledger.expire_report(now)

    def _is_deprioritized(self, worker: Worker, now: float) -> bool:
        if worker.outlier.is_cooling_down(now):
            return True
        if not worker.outlier.is_at_slow_start_limit(worker.in_flight):
            return False
        # Slow start must not send requests to wait on workers that are full.
        others = self.models.get(worker.cache.state.model, self.any_model).listed_by
        return any(
            other.takes_requests and not other.ledger.slots.full for other in others if other is not worker
        )

    def _is_unreachable(self, prefiller: Worker) -> bool:
        """Whether its model has decoders, and all of them are barred from it."""
        model = self.models.get(prefiller.cache.state.model, self.any_model)
        has_decoder = False
        for other in model.listed_by:
            if other is not prefiller and other.takes_requests and other.role in (Role.DECODE, Role.ANY):
                if not other.transfers.is_barred(prefiller):
                    return False
                has_decoder = True
        return has_decoder

    def _follow_models(self) -> None:
        self.version += 1
        bases = self.models.bases
        for base in self._latencies.keys() - bases.keys():
            del self._latencies[base]
        self.any_model.base = ""
        if len(bases) == 1:
            (self.any_model.base,) = bases
