"""KV transfer as NIXL's pull mode does it: a prefiller pins blocks, and a decoder reads them over a link."""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count

from kvrouter_loadtest.engine.clock import Timer, VirtualClock


class Link:
    """Transfers in flight share the bandwidth equally. The default is 400 Gbps at 80% efficiency."""

    def __init__(self, clock: VirtualClock, bytes_per_second: float = 40e9, latency: float = 1e-3) -> None:
        self.bytes_per_second = bytes_per_second
        self.latency = latency
        self.bytes_sent = 0
        self._clock = clock
        # All transfers advance alike, so one running total of bytes each orders their ends.
        self._progress = 0.0
        self._progress_at = 0.0
        self._transfers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()
        self._timer = Timer(None)

    def send(self, size: int, on_done: Callable[[], object]) -> None:
        self._advance()
        self.bytes_sent += size
        heappush(self._transfers, (self._progress + size, next(self._order), on_done))
        self._set_timer()

    def _advance(self) -> None:
        now = self._clock.now
        if self._transfers:
            self._progress += (now - self._progress_at) * self.bytes_per_second / len(self._transfers)
        self._progress_at = now

    def _set_timer(self) -> None:
        self._timer.cancel()
        if self._transfers:
            left = (self._transfers[0][0] - self._progress) * len(self._transfers)
            self._timer = self._clock.call_at(self._clock.now + left / self.bytes_per_second, self._end_one)

    def _end_one(self) -> None:
        self._advance()
        self._clock.call_at(self._clock.now + self.latency, heappop(self._transfers)[2])
        self._set_timer()


class Pin:
    """A finished prefill's blocks, held for one reader until it lets go or the lease runs out."""

    def __init__(self, clock: VirtualClock, lease_seconds: float, free: Callable[[bool], object]) -> None:
        """`free` is called once, with whether the lease ran out."""
        self.held = True
        self._claimed = False
        self._free = free
        self._lease = clock.call_at(clock.now + lease_seconds, lambda: self.release(expired=True))

    def claim(self) -> bool:
        """Become the one reader. A decoder's heartbeats renew the lease for as long as it queues."""
        if self._claimed or not self.held:
            return False
        self._claimed = True
        self._lease.cancel()
        return True

    def release(self, *, expired: bool = False) -> None:
        if self.held:
            self.held = False
            self._lease.cancel()
            self._free(expired)


@dataclass(frozen=True, slots=True)
class Pull:
    """The caller names the link, so the network's shape is not the engine's concern."""

    pin: Pin
    link: Link
