"""Multipart forms, read with the parser that Starlette's servers use. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BytesIO
from itertools import pairwise

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from kvrouter.http.headers import Headers, lines
from kvrouter.pieces import Buffer, joined, pieces, taken_from

MAX_PARTS = 1000
MAX_TEXT_BYTES = 16 << 10


class FormError(ValueError):
    pass


@dataclass
class _Part:
    headers: Headers = field(default_factory=list)
    data: Buffer = b""

    @property
    def name(self) -> bytes | None:
        dispositions = [value for name, value in self.headers if name.lower() == b"content-disposition"]
        if not dispositions:
            return None
        _, options = parse_options_header(dispositions[-1])
        return options.get(b"name")


class Form:
    def __init__(self, content_type: bytes, data: bytes) -> None:
        """Raises FormError."""
        _, options = parse_options_header(content_type)
        if not options.get(b"boundary"):
            raise FormError("this route takes multipart/form-data, with a boundary")
        self.size = len(data)  # as it came
        self._boundary = options[b"boundary"]
        self._parts = _parse(self._boundary, data)
        self._unchanged: bytes | None = data

    def values(self, name: bytes) -> Iterator[bytes]:
        """As they are now. Each is copied only when it is reached."""
        contents = [part.data for part in self._parts if part.name == name]
        return (joined([content]) for content in contents)

    def get(self, name: bytes) -> str:
        """The start of a text field. Of a repeated one, the last value."""
        for part in reversed(self._parts):
            if part.name == name:
                return bytes(memoryview(part.data)[:MAX_TEXT_BYTES]).decode(errors="replace")
        return ""

    def set(self, name: bytes, value: bytes) -> None:
        """A repeated field is left once, since a long value in each of its parts would multiply the form."""
        first = next((part for part in self._parts if part.name == name), None)
        if first is None:
            first = _Part([(b"Content-Disposition", b'form-data; name="%b"' % name)])
            self._parts.append(first)
        first.data = value
        self._parts = [part for part in self._parts if part is first or part.name != name]
        self._unchanged = None

    def encode(self) -> bytes:
        if self._unchanged is not None:
            return self._unchanged
        parts: list[Buffer] = []
        for part in self._parts:
            parts += [b"--%b\r\n%b\r\n" % (self._boundary, lines(part.headers)), part.data, b"\r\n"]
        return joined([*parts, b"--%b--\r\n" % self._boundary])


def _parse(boundary: bytes, data: bytes) -> list[_Part]:
    parts: list[_Part] = []
    # One buffer for all parts: many that are each short of huge would be freed together, on the event loop.
    contents = BytesIO()
    starts: list[int] = []
    name = bytearray()
    value = bytearray()

    def begin_part() -> None:
        if len(parts) == MAX_PARTS:
            raise FormError(f"the form has over {MAX_PARTS} parts")
        parts.append(_Part())
        starts.append(contents.tell())

    def end_header() -> None:
        parts[-1].headers.append((bytes(name), bytes(value)))
        name.clear()
        value.clear()

    def add_content(chunk: bytes, start: int, end: int) -> None:
        contents.write(chunk[start:end])

    parser = MultipartParser(
        boundary,
        {
            "on_part_begin": begin_part,
            "on_header_field": lambda chunk, start, end: name.extend(chunk[start:end]),
            "on_header_value": lambda chunk, start, end: value.extend(chunk[start:end]),
            "on_header_end": end_header,
            "on_part_data": add_content,
        },
    )
    try:
        for piece in pieces(data):
            parser.write(piece)
    except FormParserError as error:
        raise FormError(str(error)) from None
    finally:
        view = memoryview(taken_from(contents))  # a form that is refused may be huge too
    for part, (start, end) in zip(parts, pairwise([*starts, len(view)]), strict=True):
        part.data = view[start:end]
    return parts
