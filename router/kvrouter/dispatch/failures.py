"""The ways in which an attempt fails."""

from dataclasses import dataclass

from kvrouter.fleet.worker import Worker
from kvrouter.http.headers import Headers

# Another worker may do better. A busy one is never taken out.
BUSY_STATUSES = frozenset({429, 503, 504})
RETRIED_STATUSES = BUSY_STATUSES | {500, 502}


@dataclass
class ErrorReply(Exception):
    """The worker's own account of a failure, whether it came as a status or after a 200."""

    status: int
    headers: Headers
    body: bytes
    events: bytes = b""  # the same, for a client whose stream has begun

    def __str__(self) -> str:
        return f"it answered {self.status}"


class TransferFailed(Exception):
    """The connector failed, before a decode leg was sent."""


class WorkerFailed(Exception):
    def __init__(self, worker: Worker, cause: Exception) -> None:
        super().__init__(str(cause))
        self.worker, self.cause = worker, cause
        self.status = cause.status if isinstance(cause, ErrorReply) else None


class Refused(Exception):
    def __init__(self, retry_after: float, *, estimated: bool) -> None:
        self.retry_after = retry_after
        self.estimated = estimated  # by the router, since the policy gave no time


class NoWorker(Exception):
    pass


class NotResumable(Exception):
    """The message is a fixed phrase, safe to log and to show."""
