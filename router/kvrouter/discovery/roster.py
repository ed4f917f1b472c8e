"""Which workers are wanted: those of every source, with operators' changes on top. No I/O."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct, structs

from kvrouter.errors import InputError
from kvrouter.fleet.entry import Entry

MAX_CHANGES = 4096


class Change(Struct, frozen=True):
    """What operators have said of one worker, as Redis stores it. The latest wins."""

    at: float
    fields: dict[str, Any] = {}
    added: bool = False  # no source listed it
    removed: bool = False
    fleet: str = ""  # in Redis, the list of sources of the replica that wrote it

    @property
    def is_undone(self) -> bool:
        return not (self.fields or self.added or self.removed)

    def is_later_than(self, other: "Change | None") -> bool:
        return other is None or self.at > other.at


class Roster:
    def __init__(self, want: Callable[[Mapping[str, Entry]], None]) -> None:
        self.changes: dict[str, Change] = {}
        self.wanted: dict[str, Entry] = {}
        self._want = want
        self._sources: dict[str, list[Entry]] = {}
        self._listed: dict[str, Entry] = {}

    def list_from(self, source: str, entries: Iterable[Entry]) -> None:
        entries = list(entries)
        if entries == self._sources.get(source):
            return
        self._sources[source] = entries
        before = self._listed
        self._listed = self._combine_sources()
        # The next pod at that address is another worker.
        for url in before.keys() - self._listed.keys():
            if url in self.changes and not self.changes[url].added:
                self.changes[url] = Change(self._later(url))
        self._publish()

    def put(self, url: str, fields: dict[str, Any]) -> None:
        """Add a worker, or change these of its fields. Raises InputError."""
        known = self.changes.get(url, Change(0.0))
        added = known.added or url not in self._listed
        self._change(url, Change(self._later(url), known.fields | fields, added))

    def remove(self, url: str) -> None:
        self._change(url, Change(self._later(url), removed=url in self._listed))

    def merge(self, changes: Mapping[str, Change]) -> None:
        """Take up other replicas' changes, which are later than these and have passed `check_change`."""
        if changes:
            self.changes |= changes
            self._publish()

    def _later(self, url: str) -> float:
        """Than the last change, whatever the clock of the replica that made it."""
        return max(time.time(), self.changes.get(url, Change(0.0)).at + 0.001)

    def _change(self, url: str, change: Change) -> None:
        check_change(url, change)
        if url not in self.changes and len(self.changes) >= MAX_CHANGES:
            raise InputError(f"the admin API already holds its limit of {MAX_CHANGES} workers' changes")
        self.changes[url] = change
        self._publish()

    def _combine_sources(self) -> dict[str, Entry]:
        """A new pod can have the address of one that is terminating, so a ready entry wins."""
        listed: dict[str, Entry] = {}
        for source in sorted(self._sources):
            for entry in self._sources[source]:
                known = listed.get(entry.url)
                if known is None or known.draining or not entry.draining:
                    listed[entry.url] = entry
        return listed

    def _publish(self) -> None:
        wanted = dict(self._listed)
        for url, change in self.changes.items():
            if change.removed:
                wanted.pop(url, None)
            elif change.added or url in wanted:
                wanted[url] = _changed(wanted.get(url, Entry(url)), change)
        self.wanted = wanted
        self._want(wanted)


def check_change(url: str, change: Change) -> None:
    """Raises InputError."""
    _changed(Entry(url), change)


def _changed(entry: Entry, change: Change) -> Entry:
    try:
        return msgspec.convert(
            structs.asdict(entry) | change.fields | {"url": entry.url}, Entry, from_attributes=True
        )
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None
