"""The client's end of one request, and how far its reply has come."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager

from msgspec import Struct

from kvrouter.dispatch import sse
from kvrouter.dispatch.pace import Pace
from kvrouter.dispatch.transcript import Transcript
from kvrouter.http.headers import Headers


class Client(Struct, eq=False, kw_only=True):
    """This one keeps the reply's body, for the router's own calls. A subclass sends it."""

    status: int = 0  # until the reply has started
    failed: bool = False  # its stream ended in a worker's error event
    blocked: bool = False  # it reads slower than it is written to
    first_token_at: float | None = None
    transcript: Transcript | None = None  # once an event stream has started
    tail: bytes = b""  # the last bytes of that
    tally: Callable[[bytes], None] | None = None  # is shown the whole body
    pace: Pace | None = None
    served_by: tuple[str, str] = "", ""  # the last attempt's worker, and its prefiller
    shown_as: tuple[str, str] = "", ""  # their names for this client
    may_harm: bool = False  # it may be what made a worker fail, so it must not be sent again
    body: bytes = b""

    def start(self, status: int, headers: Headers, length: int | None = None) -> None:
        """`headers` say nothing of the length."""
        self.status = status

    def write(self, chunk: bytes, last: bool = False) -> None:
        self.body += chunk

    async def drained(self) -> None:
        """Wait while it is blocked."""

    def switched_to(self, protocol: asyncio.Protocol) -> AbstractContextManager[None]:
        """Meanwhile its connection is that protocol's."""
        raise NotImplementedError

    def reply(self, status: int, headers: Headers, body: bytes) -> None:
        self.start(status, headers, len(body))
        self.write(body, True)

    def end_stream(self, events: bytes) -> None:
        gap = b"\n\n" if sse.split_whole(self.tail)[1] else b""
        self.write(gap + events, True)
