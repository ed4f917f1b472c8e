"""What to send for one client request."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from kvrouter.fleet.worker import Worker
from kvrouter.http.headers import Headers
from kvrouter.protocols.body import Body
from kvrouter.scheduling.queue import QueuedRequest


class Trace(Protocol):
    def enter(self, name: str, worker: str = "") -> bytes:
        """Begin a span. Returns the header lines that make it a worker's parent."""

    def leave(self, name: str | None = None) -> None:
        """End that span, or all."""


class Call(Struct):
    queued: QueuedRequest
    method: bytes
    target: bytes
    headers: Headers
    data: bytes
    body: Body | None = None
    ends_with_done: bool = False
    # It names a stored response, which only one worker has: a 404 means "ask the next".
    seeks: bool = False
    websocket: bool = False
    # The true hit, once warming has made the workers' figures meaningless.
    cached_tokens: int | None = None
    splice: Callable[[bytes], bytes] | None = None  # for the events of a continuation
    trace: Trace | None = None
    tenant: str = ""

    def enter(self, leg: str, worker: Worker) -> bytes:
        return self.trace.enter(leg, worker.name) if self.trace else b""
