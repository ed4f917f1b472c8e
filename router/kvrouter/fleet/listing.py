"""Reads one server's /v1/models again and again, at little cost while it says the same. No I/O."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_128_intdigest

from kvrouter.fleet.models import Model

MAX_MODELS = 10_000


class _Card(Struct, gc=False):
    """What matters of an entry. vLLM makes up a time and a permission's id for every answer."""

    id: Any = None
    root: Any = None
    parent: Any = None
    max_model_len: Any = None

    def describes(self, entry: dict[str, Any]) -> bool:
        get = entry.get
        return (self.root, self.parent, self.max_model_len) == (
            get("root"),
            get("parent"),
            get("max_model_len"),
        )


class _Cards(Struct):
    data: list[_Card | str | float | None] = []


class _Entries(Struct):
    data: list[Raw] = []


class Listing:
    def __init__(self, known: Mapping[str, Model]) -> None:
        self.entries: list[dict[str, Any]] = []
        self._known = known
        self._digest: int | None = None

    def read(self, page: bytes) -> None:
        """`entries` stays the same list unless something that matters has changed. Raises ValueError."""
        try:
            self._read(page)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"it is not a list of models ({error})") from None

    def _read(self, page: bytes) -> None:
        cards = msgspec.json.decode(page, type=_Cards).data
        if len(cards) > MAX_MODELS:
            raise ValueError(f"it lists over {MAX_MODELS:,} models")
        digest = xxh3_128_intdigest(msgspec.json.encode(cards))
        if digest == self._digest:
            return
        texts = msgspec.json.decode(page, type=_Entries).data
        entries = [
            self._entry(card, text)
            for card, text in zip(cards, texts, strict=True)
            if isinstance(card, _Card) and isinstance(card.id, str)
        ]
        if not entries:
            raise ValueError("it lists no model")
        self.entries = entries
        self._digest = digest

    def _entry(self, card: _Card, text: Raw) -> dict[str, Any]:
        """Workers that say the same of a model share one entry."""
        known = self._known.get(card.id)
        if known and card.describes(known.entry):
            return known.entry
        # Lists and objects stay JSON: the garbage collector passes over a dict that holds none.
        return {
            name: Raw(msgspec.json.encode(value)) if isinstance(value, list | dict) else value
            for name, value in msgspec.json.decode(text).items()
        }
