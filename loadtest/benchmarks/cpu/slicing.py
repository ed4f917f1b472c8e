"""A policy that slices every long prompt once, where the default one would first have to learn to."""

from collections.abc import Iterator, Sequence

from kvrouter import Decision, Policy, Request, Send, Warm

LONG_TOKENS = 1000


class SliceOnce(Policy):
    def __init__(self) -> None:
        self._sliced: set[Request] = set()

    def schedule(self, waiting: Sequence[Request], now: float) -> Iterator[Decision]:
        for request in waiting:
            worker = request.workers[0]
            if request in self._sliced or request.warmable_tokens < LONG_TOKENS:
                yield Send(request, worker)
            else:
                self._sliced.add(request)
                yield Warm(request, worker, request.warmable_tokens)

    def on_end(self, request: Request, now: float) -> None:
        self._sliced.discard(request)
