"""While live conversations are being evicted, new ones wait until the fleet has room for them.

This is the one case in which a request waits beside an idle worker. To let it in would slow all that run.
"""

from bisect import bisect_left, insort
from collections.abc import Container, Iterator
from heapq import heappop, heappush

from kvrouter import Refuse, Request, Wait
from kvrouter_policies.goodput.pace import Pace
from kvrouter_policies.goodput.pressure import Pressure
from kvrouter_policies.goodput.reasons import Reason

# Of a later turn's mean size. A smaller first prompt is taken for chat, and does not wait.
MIN_SIZE_SHARE = 1 / 8
# The openai client gives up on a longer Retry-After, so no place is kept for longer.
MAX_KEPT_SECONDS = 120.0
# A place is kept for so long after its client was due back.
GRACE_SECONDS = 2.0
# It is told to come back after this share of its expected wait, and waits in the router for the rest.
EARLY_SHARE = 0.9
REVIEW_SECONDS = 0.25

_Place = tuple[int, float]


class Line:
    """One model's new conversations, by priority and then in order of their clients' first tries."""

    def __init__(self, now: float) -> None:
        self.pressure = Pressure(now)
        self.waiting: list[Request] = []
        self.pending: set[Request] = set()  # past this line, and not yet known to be on a worker
        self._new: list[Request] = []
        self._kept: list[_Place] = []  # for clients that were told to come back
        self._kept_until: list[tuple[float, _Place]] = []
        self.pace = Pace(now)
        self._reviewed_at = now

    def may_wait(self, request: Request, now: float) -> bool:
        pressure = self.pressure
        if not (request.begins and pressure.is_high(now)):
            return False
        is_small = request.prompt_tokens < MIN_SIZE_SHARE * pressure.mean_tokens
        return not (is_small or pressure.is_from_below(request.slo.priority))

    def add(self, request: Request) -> None:
        self._drop_place(_place(request))
        insort(self.waiting, request, key=_place)
        self._new.append(request)

    def remove(self, request: Request) -> None:
        self.pending.discard(request)
        if request.begins and self.waiting:
            index = bisect_left(self.waiting, _place(request), key=_place)
            while index < len(self.waiting) and _place(self.waiting[index]) == _place(request):
                if self.waiting[index] is request:
                    del self.waiting[index]
                    return
                index += 1

    def is_due(self, now: float) -> bool:
        return bool(self._new) or now - self._reviewed_at > REVIEW_SECONDS

    def admit(self, unsent: Container[Request], now: float) -> Iterator[Request]:
        self._reviewed_at = now
        self.pending = {request for request in self.pending if request in unsent}
        while self.waiting and self._may_start(self.waiting[0], now):
            request = self.waiting.pop(0)
            self.pace.count_start(now)
            yield request
        if self.waiting:
            self.pressure.prolong(now)

    def answer(self, now: float) -> Iterator[Wait | Refuse]:
        """Those that cannot start within their queue timeout are told when to come back."""
        while self._kept_until and self._kept_until[0][0] < now:
            self._drop_place(heappop(self._kept_until)[1])
        new = set(self._new)
        self._new.clear()
        ahead = 0
        for request in list(self.waiting):
            seconds_left = request.arrival + request.slo.max_wait - now
            if request in new or seconds_left < 0:
                starts = ahead + bisect_left(self._kept, _place(request)) + 1
                seconds = starts * self.pace.mean_gap(now)
                if request.slo.has_target and seconds > seconds_left:
                    yield self._refuse(request, seconds, now)
                    continue
            if request in new:
                yield Wait(request, Reason.NEW_CONVERSATION)
            ahead += 1

    def _may_start(self, request: Request, now: float) -> bool:
        if not self.pressure.is_high(now):
            return True
        return self.pace.has_room(request, self.pending, self.pressure.mean_tokens, now)

    def _refuse(self, request: Request, seconds: float, now: float) -> Refuse:
        self.remove(request)
        retry_after = max(EARLY_SHARE * seconds, 1.0)
        if retry_after <= MAX_KEPT_SECONDS:
            insort(self._kept, _place(request))
            heappush(self._kept_until, (now + retry_after + GRACE_SECONDS, _place(request)))
        return Refuse(request, retry_after, Reason.NEW_CONVERSATION)

    def _drop_place(self, place: _Place) -> None:
        index = bisect_left(self._kept, place)
        if self._kept[index : index + 1] == [place]:
            del self._kept[index]


def _place(request: Request) -> _Place:
    return -request.slo.priority, request.first_arrival
