"""Whether a fleet has room for another conversation, and how often it has had lately."""

from collections.abc import Collection
from math import exp

from kvrouter import Request

# Of what the caches can keep. It is over 1, since room for growth counts, and so do those that just ended.
MAX_LIVE_SHARE = 1.38
# Of the GPUs' KV memory, for the turns that run or wait. Beyond it, turns queue for memory.
MAX_BUSY_SHARE = 0.58
# A conversation grows for minutes after it begins. Unless room were kept for that, a crowd would be let in,
# and then nobody for longer than clients retry. So each recent start counts as one more later turn.
GROWTH_SECONDS = 120.0
# Starts come in waves, so their mean gap needs a longer memory.
GAP_MEMORY_SECONDS = 600.0


class _FadingCount:
    def __init__(self, memory_seconds: float, now: float) -> None:
        self._memory_seconds = memory_seconds
        self._count = 0.0
        self.added_at = now

    def add(self, now: float) -> None:
        self._count = self.value(now) + 1
        self.added_at = now

    def value(self, now: float) -> float:
        return self._count * exp((self.added_at - now) / self._memory_seconds)


class Pace:
    def __init__(self, now: float) -> None:
        self._since = now
        self._growing = _FadingCount(GROWTH_SECONDS, now)
        self._starts = _FadingCount(GAP_MEMORY_SECONDS, now)

    def count_start(self, now: float) -> None:
        self._growing.add(now)
        self._starts.add(now)

    def expected_wait(self, ahead: int, now: float) -> float:
        """Of a conversation with so many before it. A lull in the starts is taken to last as long again."""
        observed = GAP_MEMORY_SECONDS * (1 - exp((self._since - now) / GAP_MEMORY_SECONDS))
        mean_gap = observed / max(self._starts.value(now), 1)
        return max((ahead + 1) * mean_gap, now - self._starts.added_at)

    def has_room(self, request: Request, unsent: Collection[Request], mean_tokens: float, now: float) -> bool:
        """The `unsent` requests wait for a worker. `mean_tokens` is the size of a later turn."""
        keepers = {*request.workers, *request.prefillers}
        live = sum(worker.live_tokens for worker in keepers)
        if not live:
            return True
        coming = request.prompt_tokens + self._growing.value(now) * mean_tokens
        if live + coming > MAX_LIVE_SHARE * sum(worker.cache_tokens for worker in keepers):
            return False
        workers = keepers.union(request.decoders)
        memory = sum(worker.kv_tokens for worker in workers)
        busy = memory - sum(worker.free_kv_tokens for worker in workers)
        busy += sum(each.prompt_tokens for each in unsent)
        return busy < MAX_BUSY_SHARE * memory
