"""Checks one worker's mirror against the worker's own counts of prefix cache hits. No I/O."""

from collections import deque
from dataclasses import dataclass
from enum import Enum

from kvrouter.index.cache import WorkerCache
from kvrouter.vllm.kv_events import Medium

# A verdict needs a period of this many answered requests, and must come twice in a row.
PERIOD_REQUESTS = 16
EVENT_LAG_SECONDS = 1.0
MAX_SAMPLES = 256
# Of the prompt tokens sent: hits that the worker did not have, and lookups that were other clients'.
MAX_OVERESTIMATE = 0.2
MAX_FOREIGN = 0.25
# Of prompts with new blocks: those that no event confirmed.
MAX_UNCONFIRMED = 0.8


class Finding(Enum):
    WRONG_TOKENS = "it reports other blocks than were sent: its chat template or tokenizer differs"
    NO_EVENTS = "it computes prompts but reports no blocks: its events do not arrive"
    STALE_BLOCKS = "it has fewer cache hits than predicted: events were lost"


@dataclass
class _Period:
    lookups: int  # the worker's counters, when it began
    hits: int
    stores: int
    requests: int = 0
    prompt_tokens: int = 0
    predicted: int = 0
    samples: int = 0
    unconfirmed: int = 0


class Audit:
    def __init__(self, cache: WorkerCache) -> None:
        # Of this replica's requests: all tokens sent, and those that the mirror took to be cached.
        self.prompt_tokens = 0
        self.predicted_tokens = 0
        self._cache = cache
        self._period = _Period(-1, 0, 0)
        self._samples: deque[tuple[float, int]] = deque(maxlen=MAX_SAMPLES)  # when to look for which key
        self._suspected: Finding | None = None

    def count(self, prompt_tokens: int, predicted: int, *, own: bool = True) -> None:
        if own:
            self.prompt_tokens += prompt_tokens
            self.predicted_tokens += predicted
        self._period.prompt_tokens += prompt_tokens
        self._period.predicted += predicted

    def count_answer(self, new_key: int | None, now: float) -> None:
        """`new_key` is a block that the worker had to compute for it, and so should soon report."""
        self._period.requests += 1
        if new_key is None:
            return
        # A full cache may evict it at once, so a later look alone would not do.
        if self._is_reported(new_key):
            self._period.samples += 1
        else:
            self._samples.append((now + EVENT_LAG_SECONDS, new_key))

    def take_counters(self, lookups: int, hits: int, now: float) -> Finding | None:
        """The worker's own, in tokens. Returns a finding once it has come in two periods in a row."""
        self._look_at_samples(now)
        period = self._period
        stores = self._cache.counts["stored"] + self._cache.counts["orphaned"]
        found = None
        # Else these are its first counters, or those of a new process.
        if 0 <= period.lookups <= lookups:
            if not self._has_enough_samples():
                return None
            found = _judge(period, lookups - period.lookups, hits - period.hits, stores)
        self._period = _Period(lookups, hits, stores)
        if found is not self._suspected:
            self._suspected = found
            return None
        self._suspected = None
        if not self._cache.state.exact:
            return None
        return found

    def _is_reported(self, key: int) -> bool:
        return key in self._cache.tiers[Medium.GPU].held

    def _look_at_samples(self, now: float) -> None:
        while self._samples and self._samples[0][0] <= now:
            _, key = self._samples.popleft()
            self._period.samples += 1
            if not self._is_reported(key):
                self._period.unconfirmed += 1

    def _has_enough_samples(self) -> bool:
        if self._period.requests < PERIOD_REQUESTS:
            return False
        return not self._samples or self._period.samples >= PERIOD_REQUESTS


def _judge(period: _Period, lookups: int, hits: int, stores: int) -> Finding | None:
    sent = period.prompt_tokens
    computed = lookups - hits
    # Blocks that were cached before the router listened are never reported either, but they are hits.
    really_new = lookups > 0 and computed >= (sent - period.predicted) / 2
    mostly_unconfirmed = period.unconfirmed > MAX_UNCONFIRMED * max(period.samples, PERIOD_REQUESTS / 2)
    if really_new and mostly_unconfirmed:
        if stores > period.stores:
            return Finding.WRONG_TOKENS
        return Finding.NO_EVENTS
    mostly_ours = abs(lookups - sent) < MAX_FOREIGN * sent
    # As shares, since requests that still queue at the worker have not been looked up.
    if mostly_ours and period.predicted / sent - hits / lookups > MAX_OVERESTIMATE:
        return Finding.STALE_BLOCKS
    return None
