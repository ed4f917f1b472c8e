"""Checks one worker's mirror against the worker's own counts of prefix cache hits. No I/O."""

from collections import deque
from dataclasses import dataclass
from enum import Enum

from kvrouter.index.cache import WorkerCache
from kvrouter.vllm.kv_events import Medium

# A verdict needs this many answered requests, and must come twice in a row.
WINDOW_REQUESTS = 16
EVENT_LAG_SECONDS = 1.0
MAX_SAMPLES = 256
# Of the prompt tokens sent: hits that the worker did not have, and lookups that were other clients'.
MAX_OVERESTIMATE, MAX_FOREIGN = 0.2, 0.25
# Of prompts with new blocks: those that no event confirmed.
MAX_UNCONFIRMED = 0.8


class Finding(Enum):
    WRONG_TOKENS = "it reports other blocks than were sent: its chat template or tokenizer differs"
    NO_EVENTS = "it computes prompts but reports no blocks: its events do not arrive"
    STALE_BLOCKS = "it has fewer cache hits than predicted: events were lost"


@dataclass
class _Window:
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
        self.totals = 0, 0  # of this replica: prompt tokens sent, and predicted hits
        self._cache = cache
        self._window = _Window(-1, 0, 0)
        self._samples: deque[tuple[float, int]] = deque(maxlen=MAX_SAMPLES)
        self._suspected: Finding | None = None

    def count(self, prompt_tokens: int, predicted: int, *, own: bool = True) -> None:
        if own:
            self.totals = self.totals[0] + prompt_tokens, self.totals[1] + predicted
        self._window.prompt_tokens += prompt_tokens
        self._window.predicted += predicted

    def answered(self, new_key: int | None, now: float) -> None:
        """`new_key` is a block that the worker had to compute for it, and so should soon report."""
        self._window.requests += 1
        # A full cache may evict it at once, so a later look alone would not do.
        if new_key in self._cache.tiers[Medium.GPU].held:
            self._window.samples += 1
        elif new_key is not None:
            self._samples.append((now + EVENT_LAG_SECONDS, new_key))

    def review(self, lookups: int, hits: int, now: float) -> Finding | None:
        """Take in the worker's counters, which are in tokens."""
        window, held = self._window, self._cache.tiers[Medium.GPU].held
        while self._samples and self._samples[0][0] <= now:
            window.samples += 1
            window.unconfirmed += self._samples.popleft()[1] not in held
        begun = 0 <= window.lookups <= lookups
        if begun and (
            window.requests < WINDOW_REQUESTS or (self._samples and window.samples < WINDOW_REQUESTS)
        ):
            return None
        stores = self._cache.counts["stored"] + self._cache.counts["orphaned"]
        found = _judge(window, lookups - window.lookups, hits - window.hits, stores) if begun else None
        self._window = _Window(lookups, hits, stores)
        lasting = found is self._suspected
        self._suspected = None if lasting else found
        return found if lasting and self._cache.state.exact else None


def _judge(window: _Window, lookups: int, hits: int, stores: int) -> Finding | None:
    sent, computed = window.prompt_tokens, lookups - hits
    # Blocks that were cached before the router listened are never reported either, but they are hits.
    really_new = lookups > 0 and computed >= (sent - window.predicted) / 2
    if really_new and window.unconfirmed > MAX_UNCONFIRMED * max(window.samples, WINDOW_REQUESTS / 2):
        return Finding.WRONG_TOKENS if stores > window.stores else Finding.NO_EVENTS
    # As shares, since requests that still queue at the worker have not been looked up.
    if (
        abs(lookups - sent) < MAX_FOREIGN * sent
        and window.predicted / sent - hits / lookups > MAX_OVERESTIMATE
    ):
        return Finding.STALE_BLOCKS
    return None
