"""The two kinds of block set: what a worker reported, and what the router supposes.

Both can keep a journal of what changed, which the Redis store drains.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, compress, islice, repeat
from operator import is_, itemgetter, not_
from sys import getsizeof
from typing import Any

from msgspec import Struct

# In blocks: a smaller cache is not worth shrinking, and copying a larger one would stall the streams.
MIN_SHRUNK, MAX_SHRUNK = 4096, 1 << 17
MAX_BYTES_A_KEY = 60

# By label, its value now; None if it is gone.
Journal = dict[int, Any]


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
        self.journal: Journal | None = None
        self._added = 0
        self._copies: dict[int, int] = {}  # label -> physical blocks beyond the first
        self._ancestors: dict[int, Sequence[int]] = {}

    def store(self, hashes: Sequence[int], keys: Sequence[int], *, copies: bool) -> None:
        """With `copies`, a known hash is another physical block, which needs its own removal."""
        labels, held = self.labels, self.held
        for label, key in zip(hashes, keys, strict=True):
            if label not in labels:
                labels[label] = key
                held[key] = held[key] + 1 if key in held else 1
            elif copies:
                self._copies[label] = self._copies.get(label, 0) + 1
        if self.journal is not None:
            self.journal.update(zip(hashes, keys, strict=True))
        self._shrink(len(hashes))

    def anchor(self, label: int, keys: Sequence[int]) -> None:
        """Hold a prefix of which only the last block's label is known.

        The engine evicts a chain from its tail, so the rest is there for as long as that block is.
        """
        self.store([label], keys[-1:], copies=False)
        self._ancestors[label] = keys[:-1]
        for key in keys[:-1]:
            self.held[key] = self.held.get(key, 0) + 1

    def remove(self, hashes: Sequence[int]) -> None:
        labels, held, copies, ancestors = self.labels, self.held, self._copies, self._ancestors
        had_copies = bool(copies)
        for label in hashes:
            if label in copies:
                _release(copies, label)
            elif (key := labels.pop(label, None)) is not None:
                if (count := held.pop(key)) > 1:
                    held[key] = count - 1
                if ancestors:
                    for ancestor in ancestors.pop(label, ()):
                        _release(held, ancestor)
        if self.journal is not None:
            self.journal.update(
                zip(hashes, map(labels.get, hashes) if had_copies else repeat(None), strict=False)
            )

    def _shrink(self, added: int) -> None:
        """A dict that turns over grows to twice the size that it needs. A copy has only what it needs."""
        self._added += added
        due = MIN_SHRUNK < (size := len(self.held)) < min(MAX_SHRUNK, 8 * self._added)
        if due and getsizeof(self.held) > MAX_BYTES_A_KEY * size:
            self.labels, self._added = dict(self.labels), 0
            _refill(self.held, dict(self.held))

    def trim(self, capacity: int) -> None:
        """More blocks than fit means that removals were lost: the oldest are the likeliest to be gone."""
        excess = len(self.labels) - capacity
        if excess > 0:
            # Many at once, because finding the front of a dict gets slow after deletions there.
            oldest = list(islice(self.labels, excess + min(capacity // 32, 1024)))
            for label in oldest:
                self._copies.pop(label, None)
            self.remove(oldest)

    def entries(self) -> Journal:
        return self.labels.copy()

    def dump(self, journal: Journal) -> Changes:
        changes = _changes(journal)
        if copies := self._copies:
            changes.copies = {label: copies[label] for label in copies.keys() & changes.labels}
        if ancestors := self._ancestors:
            changes.ancestors = {label: list(ancestors[label]) for label in ancestors.keys() & changes.labels}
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


def _changes(journal: Journal) -> Changes:
    gone = list(map(is_, journal.values(), repeat(None)))
    kept = list(map(not_, gone))
    return Changes(
        list(compress(journal, kept)), list(compress(journal.values(), kept)), list(compress(journal, gone))
    )


def _load(values: dict[int, Any], changes: Changes) -> None:
    values.update(zip(changes.labels, changes.values, strict=True))
    for label in changes.removed:
        values.pop(label, None)


def _refill(kept: dict[int, int], content: dict[int, int]) -> None:
    """In place, since the cache refers to it."""
    kept.clear()
    kept.update(content)


def _release(counts: dict[int, int], item: int) -> None:
    if (count := counts.pop(item)) > 1:
        counts[item] = count - 1


class Guesses:
    """Blocks that a worker should hold, each until a deadline, least recently used first."""

    def __init__(self) -> None:
        # Not an OrderedDict, which takes twice the memory and which the collector would walk through.
        self.held: dict[int, float] = {}
        self.journal: Journal | None = None

    def __len__(self) -> int:
        return len(self.held)

    def add(self, keys: Sequence[int], deadline: float) -> None:
        held = self.held
        for key in held.keys() & keys if held else ():
            del held[key]
        # Tail first, which is the order in which the engine evicts.
        held.update(zip(reversed(keys), repeat(deadline)))
        if self.journal is not None:
            self.journal.update(zip(keys, repeat(deadline)))

    def discard(self, keys: Iterable[int]) -> None:
        if held := self.held:
            gone = held.keys() & keys
            for key in gone:
                del held[key]
            if self.journal is not None:
                self.journal.update(dict.fromkeys(gone))

    def expire(self, now: float, capacity: int) -> None:
        gone, excess = list[int](), len(self.held) - capacity
        for key, deadline in self.held.items():
            if deadline >= now and len(gone) >= excess:
                break
            gone.append(key)
        self.discard(gone)

    def entries(self) -> Journal:
        return self.held.copy()

    def dump(self, journal: Journal) -> Changes:
        return _changes(journal)

    def load(self, changes: Changes) -> None:
        _load(self.held, changes)

    def loaded(self) -> None:
        """Restore the order of use."""
        self.held = dict(sorted(self.held.items(), key=itemgetter(1)))
