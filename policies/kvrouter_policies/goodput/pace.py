"""Whether a fleet has room for another conversation, and how often it has had lately."""

from collections.abc import Collection
from math import exp

from kvrouter import Request

# Of what the caches can keep. It is over 1, since room for growth counts, and so do those that just ended.
MAX_LIVE_SHARE = 1.38
# Of the GPUs' KV memory, for the turns that run or wait. Beyond it, turns queue for memory.
MAX_BUSY_SHARE = 0.55
# A conversation grows for minutes after it begins. Unless room were kept for that, a crowd would be let in,
# and then nobody for longer than clients retry. So each recent start counts as one more later turn.
# Starts fade with this time constant.
MEMORY_SECONDS = 120.0


class Pace:
    def __init__(self, now: float) -> None:
        self._since = now
        self._starts = 0.0
        self._started_at = now

    def count_start(self, now: float) -> None:
        self._starts = self._recent_starts(now) + 1
        self._started_at = now

    def expected_wait(self, ahead: int, now: float) -> float:
        """Of a conversation with so many before it. A lull in the starts is taken to last as long again."""
        observed = MEMORY_SECONDS * (1 - exp((self._since - now) / MEMORY_SECONDS))
        mean_gap = observed / max(self._recent_starts(now), 1)
        return max(mean_gap, now - self._started_at) + ahead * mean_gap

    def has_room(self, request: Request, unsent: Collection[Request], mean_tokens: float, now: float) -> bool:
        """The `unsent` requests wait for a worker. `mean_tokens` is the size of a later turn."""
        keepers = {*request.workers, *request.prefillers}
        live = sum(worker.live_tokens for worker in keepers)
        if not live:
            return True
        coming = request.prompt_tokens + self._recent_starts(now) * mean_tokens
        if live + coming > MAX_LIVE_SHARE * sum(worker.cache_tokens for worker in keepers):
            return False
        workers = keepers.union(request.decoders)
        memory = sum(worker.kv_tokens for worker in workers)
        busy = memory - sum(worker.free_kv_tokens for worker in workers)
        busy += sum(each.prompt_tokens for each in unsent)
        return busy < MAX_BUSY_SHARE * memory

    def _recent_starts(self, now: float) -> float:
        return self._starts * exp((self._started_at - now) / MEMORY_SECONDS)
