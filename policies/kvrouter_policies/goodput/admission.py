"""While live conversations are being evicted, new ones wait until the fleet has room for them.

This is the one case in which a request waits beside an idle worker. To let it in would slow all that run.
"""

from bisect import bisect_left, insort
from collections.abc import Container, Iterator
from math import inf

from kvrouter import Refuse, Request, Wait
from kvrouter_policies.goodput.pace import Pace
from kvrouter_policies.goodput.pressure import Pressure
from kvrouter_policies.goodput.reasons import Reason

MIN_RETRY_SECONDS = 1.0
# The openai client gives up on a longer Retry-After, so no place is kept for longer.
MAX_KEPT_SECONDS = 120.0
# A place is kept for so long after its client was due back.
GRACE_SECONDS = 2.0
REVIEW_SECONDS = 0.1
MAX_ADMITTED = 64  # in one review
UNUSED_SECONDS = 600.0

_Place = tuple[int, float]


class Line:
    """One model's new conversations, by priority and then in order of their clients' first tries."""

    def __init__(self, now: float) -> None:
        self.pressure = Pressure(now)
        self._pace = Pace(now)
        self._waiting: list[Request] = []
        self._told: set[Request] = set()  # of those, the ones that have been given their reason
        self._unsent: set[Request] = set()  # past this line, and not known to be on a worker yet
        self._kept: dict[_Place, float] = {}  # until when, for clients that were told to come back
        self._reviewed_at = -inf

    def take(self, request: Request, now: float) -> bool:
        """Call for each arrival. False if it need not stand in line."""
        if not self._must_queue(request, now):
            self._let_pass(request, now)
            return False
        self._kept.pop(_place(request), None)
        insort(self._waiting, request, key=_place)
        return True

    def remove(self, request: Request) -> None:
        self._unsent.discard(request)
        self._told.discard(request)
        if (index := self._index_of(request)) is not None:
            del self._waiting[index]

    def is_in_use(self, now: float) -> bool:
        return bool(self._waiting) or now - self.pressure.counted_at < UNUSED_SECONDS

    def is_due(self, now: float) -> bool:
        return bool(self._waiting) and now - self._reviewed_at > REVIEW_SECONDS

    def admit(self, queued: Container[Request], now: float) -> Iterator[Request]:
        """`queued` are all requests that wait in the router."""
        self._reviewed_at = now
        self._unsent = {request for request in self._unsent if request in queued}
        full = set()  # a request that has other workers may pass one whose workers have no room
        for request in self._waiting[:MAX_ADMITTED]:
            workers = (request.workers, request.prefillers)
            if request not in queued or workers in full:
                continue
            if self._may_start(request, now):
                self.remove(request)
                self._let_pass(request, now)
                yield request
            else:
                full.add(workers)
                self.pressure.prolong(now)

    def answer(self, queued: Container[Request], now: float) -> Iterator[Wait | Refuse]:
        """Those that cannot start within their queue timeout are told when to come back."""
        self._kept = {place: until for place, until in self._kept.items() if until > now}
        kept = sorted(self._kept)
        ahead = 0
        for request in list(self._waiting):
            seconds_left = _seconds_left(request, now)
            if request in self._told and seconds_left > 0:
                ahead += 1
            elif request in queued:
                seconds = self._pace.expected_wait(ahead + bisect_left(kept, _place(request)), now)
                if seconds > seconds_left:
                    yield self._refuse(request, seconds, now)
                else:
                    self._told.add(request)
                    yield Wait(request, Reason.NEW_CONVERSATION)
                if request in self._told or _place(request) in self._kept:
                    ahead += 1

    def _must_queue(self, request: Request, now: float) -> bool:
        pressure = self.pressure
        if not (request.begins and pressure.is_high(now)):
            return False
        return not (pressure.is_chat(request) or pressure.is_from_below(request.slo.priority))

    def _may_start(self, request: Request, now: float) -> bool:
        if not self.pressure.is_high(now):
            return True
        return self._pace.has_room(request, self._unsent, self.pressure.mean_tokens, now)

    def _let_pass(self, request: Request, now: float) -> None:
        # Only now, or a crowd of new conversations would make the traffic pass for chat, and end the wait.
        self.pressure.count(request, now)
        if request.begins and not self.pressure.is_chat(request):
            self._pace.count_start(now)
        if self.pressure.is_high(now):
            self._unsent.add(request)

    def _refuse(self, request: Request, seconds: float, now: float) -> Refuse:
        self.remove(request)
        retry_after = max(seconds, MIN_RETRY_SECONDS)
        if retry_after <= MAX_KEPT_SECONDS:
            self._kept[_place(request)] = now + retry_after + GRACE_SECONDS
        return Refuse(request, retry_after, Reason.NEW_CONVERSATION)

    def _index_of(self, request: Request) -> int | None:
        if not self._waiting:
            return None
        place = _place(request)
        index = bisect_left(self._waiting, place, key=_place)
        while index < len(self._waiting) and _place(self._waiting[index]) == place:
            if self._waiting[index] is request:
                return index
            index += 1
        return None


def _place(request: Request) -> _Place:
    return -request.slo.priority, request.first_arrival


def _seconds_left(request: Request, now: float) -> float:
    """As elsewhere, a request with no target is never refused."""
    if not request.slo.has_target:
        return inf
    return request.arrival + max(request.slo.max_wait, request.slo.ttft or 0) - now
