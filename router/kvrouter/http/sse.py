"""Server-sent events: where each ends, and what its fields are. No I/O."""

import re

from kvrouter.http.errors import UpstreamError

# The last event of a Responses stream repeats the whole answer, with its logprobs.
MAX_FRAME_BYTES = 64 << 20
_END = re.compile(rb"\n\r?\n")


class Framer:
    """Cuts a stream into frames, however it arrives. A frame is one event, with its closing blank line."""

    def __init__(self) -> None:
        self.partial = bytearray()  # the start of the next frame

    def feed(self, chunk: bytes) -> list[bytes]:
        """Raises UpstreamError."""
        buffer = self.partial
        # A frame's end may begin in the last two bytes that were searched before.
        position = max(len(buffer) - 2, 0)
        buffer += chunk
        frames = []
        start = 0
        while end := _END.search(buffer, position):
            position = end.end()
            frames.append(bytes(buffer[start:position]))
            start = position
        del buffer[:start]
        if len(buffer) > MAX_FRAME_BYTES:
            raise UpstreamError(f"an event is over {MAX_FRAME_BYTES} bytes")
        return frames


def fields(frame: bytes) -> tuple[str, bytes | None]:
    """Its name, which may be empty, and its data. A comment has none."""
    name = b""
    lines = []
    for line in frame.splitlines():
        if line.startswith(b"data:"):
            lines.append(line[5:].removeprefix(b" "))
        elif line.startswith(b"event:"):
            name = line[6:].strip()
    return name.decode("latin-1"), b"\n".join(lines) if lines else None


def frame(data: bytes, name: str = "") -> bytes:
    """`data` must be one line."""
    if name:
        return b"event: %b\ndata: %b\n\n" % (name.encode(), data)
    return b"data: %b\n\n" % data
