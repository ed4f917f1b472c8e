"""Which classes of request are about, so that the others leave room for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from kvrouter import SLO, Request

# A class is expected back for this long after its last request.
MEMORY_SECONDS = 20.0


@dataclass
class _Class:
    """The requests of one model and priority, but for those with neither a target nor a priority."""

    open: int = 0
    ended_at: float = -inf
    # Of the latest that was sent in time for its TTFT target. Room for one that cannot be would be wasted.
    ttft: float = inf
    timely_at: float = -inf


class Demand:
    def __init__(self) -> None:
        self._configured: list[SLO] = []
        self._classes: dict[str, dict[int, _Class]] = {}  # by model and priority

    def configure(self, slos: Sequence[SLO]) -> None:
        self._configured = list(filter(_is_ranked, slos))

    def open(self, request: Request) -> None:
        if _is_ranked(request.slo):
            classes = self._classes.setdefault(request.base_model, {})
            classes.setdefault(request.slo.priority, _Class()).open += 1

    def count_timely(self, request: Request, now: float) -> None:
        if request.slo.ttft:
            own = self._classes[request.base_model][request.slo.priority]
            own.ttft = request.slo.ttft
            own.timely_at = now

    def close(self, request: Request, now: float) -> None:
        if _is_ranked(request.slo):
            own = self._classes[request.base_model][request.slo.priority]
            own.open -= 1
            own.ended_at = now

    def forget_old(self, now: float) -> None:
        for model, classes in list(self._classes.items()):
            for priority, own in list(classes.items()):
                if now - own.timely_at > MEMORY_SECONDS:
                    own.ttft = inf
                if not own.open and now - own.ended_at > MEMORY_SECONDS:
                    del classes[priority]
            if not classes:
                del self._classes[model]

    def needs_pacing(self, request: Request, now: float) -> bool:
        """False if nothing that it could hold up has a target or a priority."""
        if self._configured or _is_ranked(request.slo):
            return True
        if request.base_model not in self._classes:
            return False
        self.forget_old(now)
        return request.base_model in self._classes

    def recent_ttft(self, model: str, least_priority: int) -> float:
        """The tightest target that has lately been met, from this priority up."""
        classes = self._classes.get(model, {})
        return min([own.ttft for priority, own in classes.items() if priority >= least_priority], default=inf)

    def configured_ttft(self, least_priority: int) -> float:
        """The tightest target that a request may yet have, from this priority up."""
        return min(
            [slo.ttft or inf for slo in self._configured if slo.priority >= least_priority], default=inf
        )


def _is_ranked(slo: SLO) -> bool:
    return slo.priority != 0 or slo.has_target
