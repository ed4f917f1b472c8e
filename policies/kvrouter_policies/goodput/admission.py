"""While live conversations are being evicted, new ones wait until the fleet has room for them.

This is the one case in which a request waits beside an idle worker. To let it in would slow all that run.
"""

from bisect import bisect_left, insort
from collections.abc import Container, Iterator
from heapq import heappop, heappush
from math import inf

from kvrouter import Refuse, Request, Wait
from kvrouter_policies.goodput.pace import Pace
from kvrouter_policies.goodput.pressure import Pressure
from kvrouter_policies.goodput.reasons import Reason

# Of a later turn's mean size. A smaller first prompt is taken for chat, and does not wait.
MIN_SIZE_SHARE = 1 / 8
# A client is told to come back after this share of its expected wait, and waits in the router for the rest.
EARLY_SHARE = 0.9
MIN_RETRY_SECONDS = 1.0
# The openai client gives up on a longer Retry-After, so no place is kept for longer.
MAX_KEPT_SECONDS = 120.0
# A place is kept for so long after its client was due back.
GRACE_SECONDS = 2.0
REVIEW_SECONDS = 0.25
UNUSED_SECONDS = 600.0

_Place = tuple[int, float]


class Line:
    """One model's new conversations, by priority and then in order of their clients' first tries."""

    def __init__(self, now: float) -> None:
        self.pressure = Pressure(now)
        self.waiting: list[Request] = []
        self._pace = Pace(now)
        self._new: list[Request] = []
        self._unsent: set[Request] = set()  # past this line, and not known to be on a worker yet
        self._kept: list[_Place] = []  # for clients that were told to come back
        self._kept_until: list[tuple[float, _Place]] = []
        self._reviewed_at = now

    def take(self, request: Request, now: float) -> bool:
        """Call for each arrival. False if it need not stand in line."""
        self.pressure.count(request, now)
        if not self._must_queue(request, now):
            self._let_pass(request, now)
            return False
        self._drop_place(_place(request))
        insort(self.waiting, request, key=_place)
        self._new.append(request)
        return True

    def remove(self, request: Request) -> None:
        self._unsent.discard(request)
        if (index := self._index_of(request)) is not None:
            del self.waiting[index]

    def is_in_use(self, now: float) -> bool:
        return bool(self.waiting) or now - self.pressure.counted_at < UNUSED_SECONDS

    def is_due(self, now: float) -> bool:
        return bool(self._new) or (bool(self.waiting) and now - self._reviewed_at > REVIEW_SECONDS)

    def admit(self, queued: Container[Request], now: float) -> Iterator[Request]:
        """`queued` are all requests that wait in the router."""
        self._unsent = {request for request in self._unsent if request in queued}
        while self.waiting:
            request = self.waiting[0]
            if request in queued and not self._may_start(request, now):
                self.pressure.prolong(now)
                return
            del self.waiting[0]
            if request in queued:
                self._let_pass(request, now)
                yield request

    def answer(self, queued: Container[Request], now: float) -> Iterator[Wait | Refuse]:
        """Those that cannot start within their queue timeout are told when to come back."""
        while self._kept_until and self._kept_until[0][0] < now:
            self._drop_place(heappop(self._kept_until)[1])
        if now - self._reviewed_at > REVIEW_SECONDS:
            self._reviewed_at = now
            self._new += [request for request in self.waiting if _seconds_left(request, now) < 0]
        while self._new:
            request = self._new.pop(0)
            index = self._index_of(request)
            if index is None or request not in queued:
                continue
            starts = index + bisect_left(self._kept, _place(request)) + 1
            seconds = starts * self._pace.mean_gap(now)
            if seconds > _seconds_left(request, now):
                yield self._refuse(request, seconds, now)
            else:
                yield Wait(request, Reason.NEW_CONVERSATION)

    def _must_queue(self, request: Request, now: float) -> bool:
        pressure = self.pressure
        if not (request.begins and pressure.is_high(now)):
            return False
        is_small = request.prompt_tokens < MIN_SIZE_SHARE * pressure.mean_tokens
        return not (is_small or pressure.is_from_below(request.slo.priority))

    def _may_start(self, request: Request, now: float) -> bool:
        if not self.pressure.is_high(now):
            return True
        return self._pace.has_room(request, self._unsent, self.pressure.mean_tokens, now)

    def _let_pass(self, request: Request, now: float) -> None:
        if request.begins and request.prompt_tokens >= MIN_SIZE_SHARE * self.pressure.mean_tokens:
            self._pace.count_start(now)
        if self.pressure.is_high(now):
            self._unsent.add(request)

    def _refuse(self, request: Request, seconds: float, now: float) -> Refuse:
        self.remove(request)
        retry_after = max(EARLY_SHARE * seconds, MIN_RETRY_SECONDS)
        if retry_after <= MAX_KEPT_SECONDS:
            insort(self._kept, _place(request))
            heappush(self._kept_until, (now + retry_after + GRACE_SECONDS, _place(request)))
        return Refuse(request, retry_after, Reason.NEW_CONVERSATION)

    def _index_of(self, request: Request) -> int | None:
        if not self.waiting:
            return None
        place = _place(request)
        index = bisect_left(self.waiting, place, key=_place)
        while index < len(self.waiting) and _place(self.waiting[index]) == place:
            if self.waiting[index] is request:
                return index
            index += 1
        return None

    def _drop_place(self, place: _Place) -> None:
        index = bisect_left(self._kept, place)
        if index < len(self._kept) and self._kept[index] == place:
            del self._kept[index]


def _place(request: Request) -> _Place:
    return -request.slo.priority, request.first_arrival


def _seconds_left(request: Request, now: float) -> float:
    """As elsewhere, a request with no target is never refused."""
    if not request.slo.has_target:
        return inf
    return request.arrival + request.slo.max_wait - now
