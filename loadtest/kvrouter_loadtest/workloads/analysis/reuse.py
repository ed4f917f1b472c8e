"""Prefix reuse, and an LRU cache's hit rate at every size at once, by Mattson's stack distance.

As in vLLM, a prompt's last block is evicted first, so no block outlives its prefix. The stack is then the
requests, latest first, each with those of its blocks that no later request has used.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, groupby, takewhile

import numpy as np
from numpy.typing import NDArray

from kvrouter_loadtest.workloads.trace import Request, Trace


@dataclass(frozen=True, slots=True)
class Reuse:
    """The first three arrays have an entry for each time that a block is used again."""

    tokens: NDArray[np.int64]
    # The smallest cache that would still hold it.
    cache_tokens: NDArray[np.int64]
    # Since its last use.
    seconds: NDArray[np.float64]
    # For each request, what even an endless cache lacks.
    new_tokens: NDArray[np.int64]
    prompt_tokens: int

    def hit_rates(self, cache_sizes: Iterable[float]) -> list[float]:
        order = np.argsort(self.cache_tokens)
        served = np.concatenate(([0], np.cumsum(self.tokens[order])))
        fitting = np.searchsorted(self.cache_tokens[order], list(cache_sizes), side="right")
        return list(map(float, served[fitting] / self.prompt_tokens))


def reuse_of(trace: Trace, requests: Iterable[Request] | None = None) -> Reuse:
    """`requests` are the trace's own, for a caller that follows the progress."""
    size = trace.block_size
    stack = _Stack(len(trace.requests))
    lengths = np.array([request.input_length for request in trace.requests])
    times = np.array([request.timestamp for request in trace.requests]) / 1000
    last_user: dict[int, int] = {}
    # Blocks in a row with one last user: the user, the last user, the first block, how many, tokens above.
    runs: list[tuple[int, int, int, int, int]] = []
    for user, request in enumerate(requests or trace.requests):
        # In some traces an id names a block's content alone. Only a whole prefix can be reused.
        keys = list(accumulate(request.hash_ids, lambda parent, hash_id: hash((parent, hash_id))))
        seen = takewhile(lambda key: key in last_user, keys)
        start = 0
        taken = []
        for earlier, blocks in groupby(last_user[key] for key in seen):
            end = start + len(list(blocks))
            runs.append((user, earlier, start, end - start, stack.above(earlier)))
            taken.append((earlier, min(end * size, trace.requests[earlier].input_length) - start * size))
            start = end
        for earlier, tokens in taken:
            stack.add(earlier, -tokens)
        stack.add(user, request.input_length)
        last_user.update(dict.fromkeys(keys, user))

    table = np.array(runs, dtype=np.int64).reshape(-1, 5)
    counts = table[:, 3]
    users, earliers, starts, _, above = np.repeat(table, counts, axis=0).T
    places_in_run = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    offsets = (starts + places_in_run) * size
    served = np.minimum(lengths[users] - offsets, size)
    return Reuse(
        tokens=served,
        cache_tokens=above + np.minimum(offsets + size, lengths[earliers]) - starts * size,
        seconds=times[users] - times[earliers],
        new_tokens=lengths - np.bincount(users, served, len(lengths)).astype(np.int64),
        prompt_tokens=int(lengths.sum()),
    )


class _Stack:
    """The tokens that each request holds, in a Fenwick tree."""

    def __init__(self, requests: int) -> None:
        self._sums = [0] * (requests + 1)

    def add(self, request: int, tokens: int) -> None:
        while request:
            self._sums[request] += tokens
            request &= request - 1

    def above(self, request: int) -> int:
        """Held by later requests."""
        tokens = 0
        node = request + 1
        while node < len(self._sums):
            tokens += self._sums[node]
            node += node & -node
        return tokens
