"""The two kinds of block set: what a worker reported, and what the router supposes.

Both can keep a journal of what changed, which the Redis store drains.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from msgspec import Struct


class Changes(Struct, omit_defaults=True):
    """How some labels of a block set stand now, as Redis stores it."""

    labels: list[int] = []
    values: list[int] = []  # for each label, its key; or for a guess, its deadline
    removed: list[int] = []
    copies: dict[int, int] = {}
    ancestors: dict[int, list[int]] = {}


class Tier:
    """The blocks that a worker reported in one medium. Engine hashes are only labels for our keys."""

    def __init__(self) -> None:
        self.labels: dict[int, int] = {}
        self.held: dict[int, int] = {}  # key -> how many labels vouch for it
        self.journal: set[int] | None = None
        self._copies: dict[int, int] = {}  # label -> physical blocks beyond the first
        self._ancestors: dict[int, Sequence[int]] = {}

    def store(self, hashes: Sequence[int], keys: Sequence[int], *, copies: bool) -> None:
        """With `copies`, a known hash is another physical block, which needs its own removal."""
        labels, held = self.labels, self.held
        for label, key in zip(hashes, keys, strict=True):
            if label not in labels:
                labels[label] = key
                held[key] = held.get(key, 0) + 1
            elif copies:
                self._copies[label] = self._copies.get(label, 0) + 1
        if self.journal is not None:
            self.journal.update(hashes)

    def anchor(self, label: int, keys: Sequence[int]) -> None:
        """Hold a prefix of which only the last block's label is known.

        The engine evicts a chain from its tail, so the rest is there for as long as that block is.
        """
        self.store([label], keys[-1:], copies=False)
        self._ancestors[label] = keys[:-1]
        for key in keys[:-1]:
            self.held[key] = self.held.get(key, 0) + 1

    def remove(self, hashes: Sequence[int]) -> None:
        labels, copies = self.labels, self._copies
        for label in hashes:
            if label in copies:
                _release(copies, label)
            elif (key := labels.pop(label, None)) is not None:
                _release(self.held, key)
                for ancestor in self._ancestors.pop(label, ()):
                    _release(self.held, ancestor)
        if self.journal is not None:
            self.journal.update(hashes)

    def trim(self, capacity: int) -> None:
        """More blocks than fit means that removals were lost: the oldest are the likeliest to be gone."""
        excess = len(self.labels) - capacity
        if excess > 0:
            # Many at once, because finding the front of a dict gets slow after deletions there.
            oldest = list(islice(self.labels, excess + min(capacity // 32, 1024)))
            for label in oldest:
                self._copies.pop(label, None)
            self.remove(oldest)

    def entries(self) -> list[int]:
        return list(self.labels)

    def dump(self, labels: Iterable[int]) -> Changes:
        changes = _changes(self.labels, labels)
        changes.copies = {label: self._copies[label] for label in self._copies.keys() & changes.labels}
        changes.ancestors = {
            label: list(self._ancestors[label]) for label in self._ancestors.keys() & changes.labels
        }
        return changes

    def load(self, changes: Changes) -> None:
        """`held` is not kept up: call `loaded` after the last."""
        _load(self.labels, changes)
        for label in chain(changes.labels, changes.removed) if self._copies or self._ancestors else ():
            self._copies.pop(label, None)
            self._ancestors.pop(label, None)
        self._copies.update(changes.copies)
        self._ancestors.update(changes.ancestors)

    def loaded(self) -> None:
        self.held = dict(Counter(chain(self.labels.values(), *self._ancestors.values())))


def _changes(values: Mapping[int, float], labels: Iterable[int]) -> Changes:
    changes = Changes()
    for label in labels:
        if (value := values.get(label)) is None:
            changes.removed.append(label)
        else:
            changes.labels.append(label)
            changes.values.append(int(value))
    return changes


def _load(values: dict[int, Any], changes: Changes) -> None:
    values.update(zip(changes.labels, changes.values, strict=True))
    for label in changes.removed:
        values.pop(label, None)


def _release(counts: dict[int, int], item: int) -> None:
    if (count := counts.pop(item)) > 1:
        counts[item] = count - 1


class Guesses:
    """Blocks that a worker should hold, each until a deadline, least recently used first."""

    def __init__(self) -> None:
        self.held: OrderedDict[int, float] = OrderedDict()
        self.journal: set[int] | None = None

    def __len__(self) -> int:
        return len(self.held)

    def add(self, keys: Sequence[int], deadline: float) -> None:
        held = self.held
        # Tail first, which is the order in which the engine evicts.
        for key in reversed(keys):
            held[key] = deadline
            held.move_to_end(key)
        if self.journal is not None:
            self.journal.update(keys)

    def discard(self, keys: Iterable[int]) -> None:
        if self.held:
            gone = [key for key in keys if self.held.pop(key, None) is not None]
            if self.journal is not None:
                self.journal.update(gone)

    def expire(self, now: float, capacity: int) -> None:
        held = self.held
        while held and (len(held) > capacity or held[next(iter(held))] < now):
            key, _ = held.popitem(last=False)
            if self.journal is not None:
                self.journal.add(key)

    def entries(self) -> list[int]:
        return list(self.held)

    def dump(self, keys: Iterable[int]) -> Changes:
        return _changes(self.held, keys)

    def load(self, changes: Changes) -> None:
        _load(self.held, changes)

    def loaded(self) -> None:
        """Restore the order of use."""
        self.held = OrderedDict(sorted(self.held.items(), key=itemgetter(1)))
