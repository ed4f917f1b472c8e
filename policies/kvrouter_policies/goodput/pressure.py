"""Whether one model's traffic is mostly conversations, and whether those are evicting one another."""

from collections import defaultdict
from math import exp, inf

from kvrouter import Request

# What is counted fades with this time constant.
MEMORY_SECONDS = 120.0
# Fewer later turns prove nothing.
MIN_TURNS = 20
# Of all prompt tokens. Where fewer are in later turns, as in chat, a wait would spare the caches little.
MIN_CONTINUING_SHARE = 0.75
# Of the later turns' prompt tokens.
MIN_EVICTED_SHARE = 0.05
# Of the later turns. A wait makes a first turn miss its target, so it pays only once more than that is lost.
ONSET_LATE_SHARE = 0.16
RELIEF_SECONDS = 60.0
# Of a later turn's mean size. A smaller prompt takes little of the caches.
CHAT_SHARE = 1 / 8


class Pressure:
    def __init__(self, now: float) -> None:
        self.counted_at = now
        self._tokens = 0.0
        # Of later turns.
        self._turns = 0.0
        self._continuing: defaultdict[int, float] = defaultdict(float)  # prompt tokens, by priority
        self._evicted = 0.0
        self._late = 0.0
        self._high_until = -inf

    @property
    def mean_tokens(self) -> float:
        """Of a later turn's prompt."""
        return sum(self._continuing.values()) / max(self._turns, 1)

    def count(self, request: Request, now: float) -> None:
        self._fade(now)
        self._tokens += request.prompt_tokens
        if not request.continues:
            return
        self._turns += 1
        self._continuing[request.slo.priority] += request.prompt_tokens
        self._evicted += request.evicted_tokens

    def count_late(self, request: Request, now: float) -> None:
        if request.continues and request.slo.has_target:
            self._late += 1
            if self._late > ONSET_LATE_SHARE * self._turns:
                self.prolong(now)

    def prolong(self, now: float) -> None:
        """Waiting mends the lateness, but the overload lasts for as long as new conversations must wait."""
        self._high_until = now + RELIEF_SECONDS

    def is_from_agents(self, now: float) -> bool:
        turns = self._turns * exp((self.counted_at - now) / MEMORY_SECONDS)
        return turns >= MIN_TURNS and sum(self._continuing.values()) >= MIN_CONTINUING_SHARE * self._tokens

    def is_high(self, now: float) -> bool:
        if now > self._high_until or not self.is_from_agents(now):
            return False
        return self._evicted > MIN_EVICTED_SHARE * sum(self._continuing.values())

    def is_chat(self, request: Request) -> bool:
        return request.prompt_tokens < CHAT_SHARE * self.mean_tokens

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
        self._late *= factor
        for priority in self._continuing:
            self._continuing[priority] *= factor
