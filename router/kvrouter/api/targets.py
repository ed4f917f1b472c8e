"""A request's SLO: the flags' targets, then its class's, then its own headers'."""

import math
from collections.abc import Mapping

from msgspec import structs

from kvrouter.api.admission import Permit
from kvrouter.config.settings import Settings, SloClass
from kvrouter.http.errors import HttpError
from kvrouter.scheduling.contract import SLO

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
            name.lower().encode(): structs.replace(
                self._default, **{key: value for key, value in structs.asdict(own).items() if value}
            )
            for name, own in settings.slo_classes.items()
        }
        self._usual = self._slo(self._default, 0)

    def slo(self, asked: Mapping[bytes, bytes], prompt_tokens: int, permit: Permit) -> SLO:
        """`asked` are its headers. Raises HttpError."""
        if _ASKING.isdisjoint(asked) and not (permit.key or self._default.ttft_ms_per_token):
            return self._usual
        granted = permit.key and permit.key.slo_class
        targets = own_class = (
            self._classes.get(granted.lower().encode(), self._default) if granted else self._default
        )
        if (name := asked.get(_CLASS_HEADER)) is not None:
            if name.lower() not in self._classes:
                raise HttpError(400, "X-SLO-Class names no class of this router.")
            targets = self._classes[name.lower()]
        own = {
            _HEADERS[name]: _milliseconds(name, value) for name, value in asked.items() if name in _HEADERS
        }
        slo = self._slo(structs.replace(targets, **own), prompt_tokens)
        return _within(slo, self._slo(own_class, prompt_tokens), permit.over_share) if permit.key else slo

    def _slo(self, targets: SloClass, prompt_tokens: int) -> SLO:
        ttft_ms = (targets.ttft_ms or 0) + (targets.ttft_ms_per_token or 0) * prompt_tokens
        ttft, tpot, itl = (ms / 1000 if ms else None for ms in (ttft_ms, targets.tpot_ms, targets.itl_ms))
        return SLO(ttft=ttft, tpot=tpot, itl=itl, priority=targets.priority, max_wait=self._max_wait)


def _within(asked: SLO, best: SLO, over_share: bool) -> SLO:
    """No target tighter than the key's class has, and none that it lacks."""
    pairs = (asked.ttft, best.ttft), (asked.tpot, best.tpot), (asked.itl, best.itl)
    ttft, tpot, itl = (least and max(target or 0, least) for target, least in pairs)
    priority = min(asked.priority, best.priority) - over_share
    return SLO(ttft=ttft, tpot=tpot, itl=itl, priority=priority, max_wait=best.max_wait)


def _milliseconds(name: bytes, value: bytes) -> float:
    try:
        if 0 < (number := float(value)) < math.inf:
            return number
    except ValueError:
        pass
    raise HttpError(400, f"The header {name.decode()} must be a number of milliseconds above 0.")
