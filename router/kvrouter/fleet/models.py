"""The names that clients may ask for, and who lists each. No I/O.

A change of one worker's list costs that list's length. A change of its health costs nothing here.
"""

from bisect import insort
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain, count
from typing import Any

from msgspec import Struct

from kvrouter.fleet.worker import Worker


class Model(Struct, gc=False):
    """A name that clients may ask for, as the first worker that lists it describes it."""

    name: str
    entry: dict[str, Any]
    base: str  # the first name of the model underneath, which aliases and adapters share
    adapter: str
    listed_by: list[Worker] = []  # in the registry's order

    @property
    def workers(self) -> list[Worker]:
        """Those that take requests."""
        return [worker for worker in self.listed_by if worker.takes_requests]


class _Listing(Struct):
    place: int  # of its worker, in the registry's order
    entries: dict[str, dict[str, Any]] = {}  # by name
    base: dict[str, Any] = {}


class Models(Mapping[str, Model]):
    """A model whose workers are all down stays known: that is a 503, not a 404."""

    def __init__(self) -> None:
        self.bases: Counter[str] = Counter()  # how many names rest on each
        self._models: dict[str, Model] = {}
        self._plain_names: dict[str, dict[str, None]] = {}  # by base, those that are not adapters
        self._listings: dict[Worker, _Listing] = {}
        self._places = count()

    def __getitem__(self, name: str) -> Model:
        return self._models[name]

    def __len__(self) -> int:
        return len(self._models)

    def __iter__(self) -> Iterator[str]:
        """In the workers' order, so that it does not depend on which answered first."""
        names = chain.from_iterable(listing.entries for listing in self._listings.values())
        return iter(dict.fromkeys(names))

    def names_of(self, base: str) -> list[str]:
        return list(self._plain_names.get(base, ()))

    def add_worker(self, worker: Worker) -> None:
        self._listings[worker] = _Listing(next(self._places))

    def remove_worker(self, worker: Worker) -> None:
        self.set_entries(worker, [])
        del self._listings[worker]

    def set_entries(self, worker: Worker, entries: list[dict[str, Any]]) -> None:
        listing = self._listings[worker]
        before = listing.entries
        listing.entries = {entry["id"]: entry for entry in entries}
        listing.base = base_entry(entries) if entries else {}
        for name in before.keys() - listing.entries.keys():
            listed_by = self._models[name].listed_by
            listed_by.remove(worker)
            self._describe(name, listed_by)
        for name in listing.entries:
            model = self._models.get(name)
            listed_by = model.listed_by if model else []
            if name not in before:
                insort(listed_by, worker, key=self._place)
            if listed_by[0] is worker:
                self._describe(name, listed_by)

    def _place(self, worker: Worker) -> int:
        return self._listings[worker].place

    def _describe(self, name: str, listed_by: list[Worker]) -> None:
        old = self._models.get(name)
        if not listed_by:
            self._uncount(self._models.pop(name))
            return
        listing = self._listings[listed_by[0]]
        entry = listing.entries[name]
        base = listing.base["id"]
        alias = not entry.get("parent") and entry.get("root", name) == listing.base.get("root", base)
        model = self._models[name] = Model(name, entry, base, "" if alias else name, listed_by)
        if old and (old.base, old.adapter) == (model.base, model.adapter):
            return
        if old:
            self._uncount(old)
        self.bases[base] += 1
        if alias:
            self._plain_names.setdefault(base, {})[name] = None

    def _uncount(self, model: Model) -> None:
        self._plain_names.get(model.base, {}).pop(model.name, None)
        self.bases[model.base] -= 1
        if not self.bases[model.base]:
            del self.bases[model.base]
            self._plain_names.pop(model.base, None)


def base_entry(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return next((entry for entry in entries if not entry.get("parent")), entries[0])
