"""Multipart forms, read with the parser that Starlette's servers use. No I/O."""

from dataclasses import dataclass, field
from io import BytesIO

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
    data: bytes = b""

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

    def values(self, name: bytes) -> list[bytes]:
        return [part.data for part in self._parts if part.name == name]

    def get(self, name: bytes) -> str:
        """The start of a text field. Of a repeated one, the last value."""
        for part in reversed(self._parts):
            if part.name == name:
                return part.data[:MAX_TEXT_BYTES].decode(errors="replace")
        return ""

    def set(self, name: bytes, value: bytes) -> None:
        if not self.values(name):
            self._parts.append(_Part([(b"Content-Disposition", b'form-data; name="%b"' % name)]))
        for part in self._parts:
            if part.name == name:
                part.data = value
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
    contents: list[BytesIO] = []
    name = bytearray()
    value = bytearray()

    def begin_part() -> None:
        if len(parts) == MAX_PARTS:
            raise FormError(f"the form has over {MAX_PARTS} parts")
        parts.append(_Part())
        contents.append(BytesIO())

    def end_header() -> None:
        parts[-1].headers.append((bytes(name), bytes(value)))
        name.clear()
        value.clear()

    def add_content(chunk: bytes, start: int, end: int) -> None:
        contents[-1].write(chunk[start:end])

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
    for part, content in zip(parts, contents, strict=True):
        part.data = taken_from(content)
    return parts
