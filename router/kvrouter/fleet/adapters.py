"""Which LoRA adapters a worker has on its GPU. No I/O."""

from collections import Counter
from collections.abc import Collection

# To bring one from host memory. An estimate.
LOAD_SECONDS = 0.05
# For a worker that reports no limit.
MAX_RECENT = 64


class Adapters:
    def __init__(self) -> None:
        self.limit: int | None = None
        self._own: Counter[str] = Counter()
        self._reported: Collection[str] = ()
        self._recent: dict[str, None] = {}  # the engine evicts the least recently used

    def take_report(self, in_use: Collection[str], limit: int | None) -> None:
        self._reported = in_use
        self.limit = limit
        for name in in_use:
            self._touch(name)

    def open(self, name: str) -> None:
        self._own[name] += 1
        self._touch(name)

    def close(self, name: str) -> None:
        self._own -= Counter([name])

    def load_seconds(self, name: str) -> float:
        return 0.0 if name in self._recent else LOAD_SECONDS

    def has_room(self, name: str) -> bool:
        """If not, a request would wait until all those of another adapter have ended."""
        if self.limit is None:
            return True
        in_use = {*self._own, *self._reported}
        return name in in_use or len(in_use) < self.limit

    def _touch(self, name: str) -> None:
        self._recent.pop(name, None)
        self._recent[name] = None
        while len(self._recent) > (self.limit or MAX_RECENT):
            del self._recent[next(iter(self._recent))]
