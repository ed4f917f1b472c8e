"""A request's SLO: the flags' targets, then its class's, then its own headers'."""

import math
from collections.abc import Mapping

from msgspec import structs

from kvrouter.api.admission import Permit
from kvrouter.config.settings import Settings, SloClass
from kvrouter.http.errors import HttpError
from kvrouter.scheduling.contract import SLO
from kvrouter.scheduling.request import QueuedRequest

_CLASS_HEADER = b"x-slo-class"
_TARGETS = ("ttft_ms", "ttft_ms_per_token", "tpot_ms", "itl_ms")
_HEADERS = {b"x-slo-" + name.replace("_", "-").encode(): name for name in _TARGETS}
_ASKING = frozenset({_CLASS_HEADER, *_HEADERS})


class Targets:
    def __init__(self, settings: Settings) -> None:
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._max_wait = settings.queue_timeout_secs
        self._default = SloClass(**{name: getattr(settings, f"slo_{name}") for name in _TARGETS})
        self._classes = {
            name.lower().encode(): self._filled(own) for name, own in settings.slo_classes.items()
        }
        self._usual = self._slo(self._default, 0)

    @property
    def slos(self) -> list[SLO]:
        """The default and those of the classes, for a prompt of one token."""
        return [self._slo(targets, 1) for targets in (self._default, *self._classes.values())]

    def assign(self, queued: QueuedRequest, asked: Mapping[bytes, bytes], permit: Permit) -> None:
        """Set its SLO and its class. `asked` are its headers. Raises HttpError."""
        if _ASKING.isdisjoint(asked) and not (permit.key or self._default.ttft_ms_per_token):
            queued.slo = self._usual
            return
        name = b""
        if permit.key and permit.key.slo_class:
            name = permit.key.slo_class.lower().encode()
        granted = self._classes.get(name, self._default)
        queued.slo = self._slo(self._asked_for(asked, granted), queued.prompt_tokens)
        queued.slo_class = asked.get(_CLASS_HEADER, name).lower().decode()
        if permit.key:
            queued.slo = _within(queued.slo, self._slo(granted, queued.prompt_tokens), permit.over_share)
            # Policies may reserve workers for a class, so a key can only step down from its own.
            if self._classes.get(queued.slo_class.encode(), granted).priority >= granted.priority:
                queued.slo_class = name.decode()

    def _filled(self, own: SloClass) -> SloClass:
        """With the flags' targets where it has none."""
        return structs.replace(
            self._default, **{key: value for key, value in structs.asdict(own).items() if value}
        )

    def _asked_for(self, asked: Mapping[bytes, bytes], targets: SloClass) -> SloClass:
        if (name := asked.get(_CLASS_HEADER)) is not None:
            if name.lower() not in self._classes:
                raise HttpError(400, "X-SLO-Class names no class of this router.")
            targets = self._classes[name.lower()]
        own = {
            _HEADERS[name]: _milliseconds(name, value) for name, value in asked.items() if name in _HEADERS
        }
        return structs.replace(targets, **own)

    def _slo(self, targets: SloClass, prompt_tokens: int) -> SLO:
        ttft_ms = (targets.ttft_ms or 0) + (targets.ttft_ms_per_token or 0) * prompt_tokens
        return SLO(
            ttft=_seconds(ttft_ms),
            tpot=_seconds(targets.tpot_ms),
            itl=_seconds(targets.itl_ms),
            priority=targets.priority,
            max_wait=self._max_wait,
        )


def _seconds(milliseconds: float | None) -> float | None:
    return milliseconds / 1000 if milliseconds else None


def _within(asked: SLO, best: SLO, over_share: bool) -> SLO:
    priority = min(asked.priority, best.priority)
    if over_share:
        priority -= 1
    return SLO(
        ttft=_no_tighter(asked.ttft, best.ttft),
        tpot=_no_tighter(asked.tpot, best.tpot),
        itl=_no_tighter(asked.itl, best.itl),
        priority=priority,
        max_wait=best.max_wait,
    )


def _no_tighter(asked: float | None, granted: float | None) -> float | None:
    """A request cannot have a target that its key's class lacks."""
    if granted is None:
        return None
    return max(asked or 0, granted)


def _milliseconds(name: bytes, value: bytes) -> float:
    try:
        if 0 < (number := float(value)) < math.inf:
            return number
    except ValueError:
        pass
    raise HttpError(400, f"The header {name.decode()} must be a number of milliseconds above 0.")
