"""The size of an offload tier, which no worker reports: the most that it holds while it evicts."""


class TierSize:
    def __init__(self) -> None:
        self.chunks = 0  # until it has evicted
        self.is_cut = False  # it has held more than the index follows
        # Since its contents last turned over.
        self._peak = 0
        self._evicted = 0

    def observe(self, held: int) -> None:
        self._peak = max(self._peak, held)
        if self.chunks:
            self.chunks = max(self.chunks, held)

    def count_eviction(self, held: int, evicted: int) -> None:
        """`held` is from before it. Only known chunks count: a router that came late knows too few."""
        if not evicted:
            return
        self._peak = max(self._peak, held)
        self.chunks = max(self.chunks, self._peak)
        self._evicted += evicted
        if self._evicted >= self.chunks:
            self.chunks = self._peak  # it may have shrunk
            self._peak = 0
            self._evicted = 0
