"""The default policy: a deadline scheduler where there are targets or priorities, and else least cost."""

from collections.abc import Iterator, Sequence

from kvrouter import SLO, Claim, Decision, Policy, Request, Worker
from kvrouter_policies.goodput.deadlines import Deadlines
from kvrouter_policies.goodput.demand import Demand
from kvrouter_policies.goodput.greedy import Greedy


class Goodput(Policy):
    """The default: by deadline where there are SLOs, and else at the least cost."""

    def __init__(self) -> None:
        self._demand = Demand()
        self._greedy = Greedy()
        self._deadlines = Deadlines(self._demand)
        self._unpaced: list[Request] = []

    def on_config(self, slos: Sequence[SLO]) -> None:
        self._demand.configure(slos)

    def on_arrival(self, request: Request, now: float) -> None:
        self._demand.open(request)
        self._enqueue(request, now)

    def on_return(self, request: Request, now: float) -> None:
        self._enqueue(request, now)

    def on_end(self, request: Request, now: float) -> None:
        self._demand.close(request, now)
        self._deadlines.forget(request)

    def schedule(self, waiting: Sequence[Request], now: float) -> Iterator[Decision]:
        while self._unpaced:
            request = self._unpaced.pop()
            if request in waiting:
                yield self._greedy.place(request, now)
        if self._deadlines.jobs:
            yield from self._deadlines.schedule(waiting, now)

    def claims(self, worker: Worker) -> Iterator[Claim]:
        return self._deadlines.claims(worker)

    def _enqueue(self, request: Request, now: float) -> None:
        if request.may_wait and self._demand.needs_pacing(request, now):
            self._deadlines.add(request, now)
        else:
            self._unpaced.append(request)
