"""Whether one model's conversations are evicting one another."""

from collections import defaultdict
from math import exp

from kvrouter import Request

# What is counted fades with this time constant.
MEMORY_SECONDS = 120.0
# Fewer turns prove nothing.
MIN_TURNS = 20
# Of all prompt tokens. Where most are not in later turns, as in chat, a wait would spare the caches little.
MIN_CONTINUING_SHARE = 0.75
# Of the later turns' prompt tokens.
MIN_EVICTED_SHARE = 0.05


class Pressure:
    def __init__(self, now: float) -> None:
        self.counted_at = now
        self._tokens = 0.0
        # Of later turns.
        self._turns = 0.0
        self._continuing: defaultdict[int, float] = defaultdict(float)  # prompt tokens, by priority
        self._evicted = 0.0

    @property
    def mean_tokens(self) -> float:
        """Of a later turn's prompt."""
        return sum(self._continuing.values()) / max(self._turns, 1)

    def count(self, request: Request, now: float) -> None:
        self._fade(now)
        is_retry = request.first_arrival < request.arrival
        if not is_retry:
            self._tokens += request.prompt_tokens
        if request.continues and not is_retry:
            self._turns += 1
            self._continuing[request.slo.priority] += request.prompt_tokens
            self._evicted += request.evicted_tokens

    def is_high(self, now: float) -> bool:
        turns = self._turns * exp((self.counted_at - now) / MEMORY_SECONDS)
        continuing = sum(self._continuing.values())
        if turns < MIN_TURNS or continuing < MIN_CONTINUING_SHARE * self._tokens:
            return False
        return self._evicted > MIN_EVICTED_SHARE * continuing

    def is_from_below(self, priority: int) -> bool:
        """Whether most of it comes from lower classes, for whose sake this one does not wait."""
        lower = sum(tokens for each, tokens in self._continuing.items() if each < priority)
        return lower > sum(self._continuing.values()) / 2

    def _fade(self, now: float) -> None:
        factor = exp((self.counted_at - now) / MEMORY_SECONDS)
        self.counted_at = now
        self._tokens *= factor
        self._turns *= factor
        self._evicted *= factor
        for priority in self._continuing:
            self._continuing[priority] *= factor
