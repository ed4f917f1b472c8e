"""The affinity policies that users of vllm-router and SGLang's router know."""

import random
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from kvrouter import Policy, Request, Worker


class CacheAware(Policy):
    """The best holder of the prefix, unless it holds too little or the load is too uneven."""

    def __init__(
        self,
        cache_threshold: float = 0.3,
        balance_abs_threshold: int = 64,
        balance_rel_threshold: float = 1.5,
    ) -> None:
        self._cache_threshold = cache_threshold
        self._abs_threshold = balance_abs_threshold
        self._rel_threshold = balance_rel_threshold

    def choose(self, request: Request, workers: Sequence[Worker]) -> Worker:
        by_load = sorted(workers, key=lambda worker: (worker.in_flight, random.random()))
        least = by_load[0].in_flight
        most = by_load[-1].in_flight
        if most - least > self._abs_threshold and most > self._rel_threshold * least:
            return by_load[0]
        holder = max(by_load, key=lambda worker: (worker.hit(request).total, worker.cached_tokens(request)))
        if holder.hit(request).total > self._cache_threshold * request.prompt_tokens:
            return holder
        return by_load[0]


class ConsistentHash(Policy):
    """Rendezvous hashing: a session moves only if its worker leaves, or a new one wins it."""

    def choose(self, request: Request, workers: Sequence[Worker]) -> Worker:
        if (session := request.session) is None:
            return min(workers, key=lambda worker: (worker.in_flight, random.random()))
        return max(workers, key=lambda worker: xxh3_64_intdigest(worker.name.encode(), session))
