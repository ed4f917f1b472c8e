"""The default policy: a deadline scheduler for requests that have an SLO, least cost for the others."""

from collections.abc import Iterator, Sequence
from itertools import filterfalse

from kvrouter import Claim, Decision, Policy, Request, Worker
from kvrouter_policies.goodput.deadlines import Deadlines
from kvrouter_policies.goodput.greedy import Greedy
from kvrouter_policies.goodput.lane import has_target


class Goodput(Policy):
    """The default: by deadline if a request has an SLO, and else at the least cost."""

    def __init__(self) -> None:
        self._greedy, self._deadlines = Greedy(), Deadlines()

    def schedule(self, waiting: Sequence[Request], now: float) -> Iterator[Decision]:
        queued, new = self._deadlines.queued, []
        for request in filterfalse(queued.__contains__, waiting):
            if has_target(request.slo) or request.slo.priority < 0:
                new.append(request)
            else:
                yield self._greedy.place(request)
        if new or queued:
            yield from self._deadlines.schedule(new, set(waiting), now)

    def claims(self, worker: Worker) -> Iterator[Claim]:
        return self._deadlines.claims(worker)
