"""Multipart forms, read with the parser that Starlette's servers use. No I/O."""

from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from kvrouter.http.headers import Headers, lines

MAX_PARTS = 1000


class FormError(ValueError):
    pass


@dataclass
class _Part:
    headers: Headers = field(default_factory=list)
    data: bytearray = field(default_factory=bytearray)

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
        self._boundary = options[b"boundary"]
        self._parts = _parse(self._boundary, data)
        self._unchanged: bytes | None = data

    def values(self, name: bytes) -> list[bytes]:
        return [bytes(part.data) for part in self._parts if part.name == name]

    def get(self, name: bytes) -> str:
        """Of a repeated field, the last value."""
        values = self.values(name)
        return values[-1].decode(errors="replace") if values else ""

    def set(self, name: bytes, value: bytes) -> None:
        if not self.values(name):
            self._parts.append(_Part([(b"Content-Disposition", b'form-data; name="%b"' % name)]))
        for part in self._parts:
            if part.name == name:
                part.data[:] = value
        self._unchanged = None

    def encode(self) -> bytes:
        if self._unchanged is not None:
            return self._unchanged
        parts = [
            b"--%b\r\n%b\r\n%b\r\n" % (self._boundary, lines(p.headers), bytes(p.data)) for p in self._parts
        ]
        return b"".join([*parts, b"--%b--\r\n" % self._boundary])


def _parse(boundary: bytes, data: bytes) -> list[_Part]:
    parts: list[_Part] = []
    name = bytearray()
    value = bytearray()

    def begin_part() -> None:
        if len(parts) == MAX_PARTS:
            raise FormError(f"the form has over {MAX_PARTS} parts")
        parts.append(_Part())

    def end_header() -> None:
        parts[-1].headers.append((bytes(name), bytes(value)))
        name.clear()
        value.clear()

    parser = MultipartParser(
        boundary,
        {
            "on_part_begin": begin_part,
            "on_header_field": lambda chunk, start, end: name.extend(chunk[start:end]),
            "on_header_value": lambda chunk, start, end: value.extend(chunk[start:end]),
            "on_header_end": end_header,
            "on_part_data": lambda chunk, start, end: parts[-1].data.extend(chunk[start:end]),
        },
    )
    try:
        parser.write(data)
    except FormParserError as error:
        raise FormError(str(error)) from None
    return parts
