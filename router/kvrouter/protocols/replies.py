"""What the readers of all APIs' replies share."""

from typing import Any, TypeVar

import msgspec

from kvrouter.http import sse
from kvrouter.http.errors import HttpError
from kvrouter.pieces import Buffer
from kvrouter.protocols.body import UNREADABLE
from kvrouter.protocols.events import Event, Failed, Finished, KeepAlive, Other

# A worker that shuts down or goes to sleep aborts its answers under a 200.
ABORTED = Failed(b"", 502, b"")
DONE = b"data: [DONE]\n\n"
# A comment, which the clients of every API skip.
KEEP_ALIVE = b": keep-alive\n\n"
# A count beyond any model's context is a worker's fault, and must not be learned from.
MAX_TOKENS = 1 << 26

T = TypeVar("T")
_ANY = msgspec.json.Decoder()


def parse(decoder: msgspec.json.Decoder[T], data: Buffer) -> T | None:
    """None if it does not have that shape."""
    try:
        return decoder.decode(data)
    except UNREADABLE:
        return None


def token_count(value: object) -> int | None:
    if type(value) is int and 0 <= value <= MAX_TOKENS:
        return value
    return None


def error_status(error: Any) -> int:
    """vLLM gives the HTTP status as an error's code."""
    code = error.get("code") if isinstance(error, dict) else None
    if type(code) is int and 400 <= code < 600:
        return code
    return 500


def failure(data: bytes, error: Any) -> Failed:
    """For an error in OpenAI's shape that came under a 200."""
    return Failed(data, error_status(error), msgspec.json.encode({"error": error}))


def read_error(status: int, reply: bytes) -> HttpError:
    """A worker's error reply in any API's shape, so that it can be written in another form."""
    match parse(_ANY, reply):
        case {"error": {"message": str(message), "param": str(param)}}:
            return HttpError(status, message, param)
        case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
            return HttpError(status, message)
    return HttpError(status, f"The worker answered {status}.")


class StreamReader:
    """Turns one streamed reply into events. A subclass knows one API's frames."""

    def __init__(self) -> None:
        self._framer = sse.Framer()

    def feed(self, chunk: bytes) -> list[Event]:
        """Raises UpstreamError if an event is over the limit."""
        events: list[Event] = []
        for frame in self._framer.feed(chunk):
            events += self._read_frame(frame)
        return events

    def end(self) -> list[Event]:
        """No more will come. Unless some event was Finished or Failed, the answer is not whole."""
        rest = bytes(self._framer.partial)
        self._framer.partial.clear()
        # The last frame may lack its blank line. Any other that does was cut off.
        events = self._read_frame(rest)
        if any(isinstance(event, Finished) for event in events):
            return events
        return []

    def _read_frame(self, frame: bytes) -> list[Event]:
        name, data = sse.fields(frame)
        if data is None:
            return [KeepAlive(frame)]
        return self.read(frame, name, data)

    def read(self, frame: bytes, name: str, data: bytes) -> list[Event]:
        return [Other(frame)]
