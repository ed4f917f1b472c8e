"""The names that clients may ask for, and who lists each. No I/O.

A change of one worker's list costs that list's length. A change of its health costs nothing here.
"""

from bisect import insort
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain, count

from msgspec import Struct

from kvrouter.fleet.worker import Worker
from kvrouter.vllm.models import ModelCard, base_card, is_adapter, name_of


class Model(Struct, gc=False):
    """A name that clients may ask for, as the first worker that lists it describes it."""

    name: str
    entry: ModelCard
    base: str  # the first name of the model underneath, which aliases and adapters share
    adapter: str
    listed_by: list[Worker] = []  # in the registry's order

    @property
    def workers(self) -> list[Worker]:
        """Those that take requests."""
        return [worker for worker in self.listed_by if worker.takes_requests]


class _Listing(Struct):
    place: int  # of its worker, in the registry's order
    cards: dict[str, ModelCard] = {}  # by name
    base: ModelCard = {}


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
        names = chain.from_iterable(listing.cards for listing in self._listings.values())
        return iter(dict.fromkeys(names))

    def names_of(self, base: str) -> list[str]:
        return list(self._plain_names.get(base, ()))

    def card_of(self, name: str) -> ModelCard | None:
        if name in self._models:
            return self._models[name].entry
        return None

    def add_worker(self, worker: Worker) -> None:
        self._listings[worker] = _Listing(next(self._places))

    def remove_worker(self, worker: Worker) -> None:
        self.set_cards(worker, [])
        del self._listings[worker]

    def set_cards(self, worker: Worker, cards: list[ModelCard]) -> None:
        listing = self._listings[worker]
        before = listing.cards
        listing.cards = {name_of(card): card for card in cards}
        listing.base = base_card(cards) if cards else {}
        for name in before.keys() - listing.cards.keys():
            listed_by = self._models[name].listed_by
            listed_by.remove(worker)
            self._update(name, listed_by)
        for name in listing.cards:
            model = self._models.get(name)
            listed_by = model.listed_by if model else []
            if name not in before:
                insort(listed_by, worker, key=self._place)
            if listed_by[0] is worker:
                self._update(name, listed_by)

    def _place(self, worker: Worker) -> int:
        return self._listings[worker].place

    def _update(self, name: str, listed_by: list[Worker]) -> None:
        if not listed_by:
            self._uncount(self._models.pop(name))
            return
        listing = self._listings[listed_by[0]]
        card = listing.cards[name]
        adapter = name if is_adapter(card, listing.base) else ""
        model = Model(name, card, name_of(listing.base), adapter, listed_by)
        old = self._models.get(name)
        self._models[name] = model
        if old is None:
            self._count(model)
        elif old.base != model.base or old.adapter != model.adapter:
            self._uncount(old)
            self._count(model)

    def _count(self, model: Model) -> None:
        self.bases[model.base] += 1
        if not model.adapter:
            self._plain_names.setdefault(model.base, {})[model.name] = None

    def _uncount(self, model: Model) -> None:
        self._plain_names.get(model.base, {}).pop(model.name, None)
        self.bases[model.base] -= 1
        if not self.bases[model.base]:
            del self.bases[model.base]
            self._plain_names.pop(model.base, None)


def base_model_of(worker: Worker) -> str:
    """The first name of the model that it has loaded."""
    return name_of(base_card(worker.models))
