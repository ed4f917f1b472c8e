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
        self._cache, self._abs, self._rel = cache_threshold, balance_abs_threshold, balance_rel_threshold

    def choose(self, request: Request, workers: Sequence[Worker]) -> Worker:
        by_load = sorted(workers, key=lambda worker: (worker.in_flight, random.random()))
        least, most = by_load[0].in_flight, by_load[-1].in_flight
        if most - least > self._abs and most > self._rel * least:
            return by_load[0]
        holder = max(by_load, key=lambda worker: worker.cached_tokens(request))
        return holder if holder.cached_tokens(request) > self._cache * request.prompt_tokens else by_load[0]


class ConsistentHash(Policy):
    """Rendezvous hashing: a session moves only if its worker leaves, or a new one wins it."""

    def choose(self, request: Request, workers: Sequence[Worker]) -> Worker:
        if (session := request.session) is None:
            return min(workers, key=lambda worker: (worker.in_flight, random.random()))
        return max(workers, key=lambda worker: xxh3_64_intdigest(worker.name.encode(), session))
