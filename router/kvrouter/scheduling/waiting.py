"""The waiting requests, as a policy sees them."""

from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter
from typing import overload

from kvrouter.scheduling.request import QueuedRequest


class Waiting(Sequence[QueuedRequest]):
    """In order of arrival. They are sorted only if the policy reads them, so a long queue costs nothing."""

    def __init__(self, requests: Collection[QueuedRequest]) -> None:
        self._requests = requests
        self._sorted: list[QueuedRequest] | None = None

    def __contains__(self, request: object) -> bool:
        return request in self._requests

    def __len__(self) -> int:
        return len(self._requests if self._sorted is None else self._sorted)

    def __iter__(self) -> Iterator[QueuedRequest]:
        return iter(self._snapshot())

    @overload
    def __getitem__(self, index: int) -> QueuedRequest: ...
    @overload
    def __getitem__(self, index: slice) -> list[QueuedRequest]: ...
    def __getitem__(self, index: int | slice) -> QueuedRequest | list[QueuedRequest]:
        return self._snapshot()[index]

    def _snapshot(self) -> list[QueuedRequest]:
        if self._sorted is None:
            self._sorted = sorted(self._requests, key=attrgetter("arrival"))
        return self._sorted
