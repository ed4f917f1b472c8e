"""Reads the multipart forms of the audio routes, with the parser that vLLM itself uses."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from kvrouter.api.sanitize import without_transfer_params
from kvrouter.protocols.body import Body, BodyError

MAX_PARTS = 1000


@dataclass
class _Part:
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    data: bytearray = field(default_factory=bytearray)

    @property
    def name(self) -> bytes | None:
        dispositions = [value for name, value in self.headers if name.lower() == b"content-disposition"]
        return parse_options_header(dispositions[-1])[1].get(b"name") if dispositions else None

    def encode(self, boundary: bytes) -> bytes:
        head = b"".join(b"%b: %b\r\n" % header for header in self.headers)
        return b"--%b\r\n%b\r\n%b\r\n" % (boundary, head, bytes(self.data))


def read_form(content_type: bytes, data: bytes, aliases: Mapping[str, str]) -> tuple[str, bytes]:
    """The model that a form names, and the form without transfer parameters. Raises BodyError."""
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise BodyError("this route takes multipart/form-data, with a boundary")
    parts, model, edited = _parts(boundary, data), "", False
    for part in parts:
        if part.name == b"model":
            model = part.data.decode(errors="replace")
            if model in aliases:
                part.data[:], edited = aliases[model].encode(), True
        elif part.name == b"vllm_xargs" and part.data:
            extra = Body(bytes(part.data))
            if (clean := without_transfer_params(extra)) is not extra:
                part.data[:], edited = clean.data, True
    if edited:
        data = b"".join(part.encode(boundary) for part in parts) + b"--%b--\r\n" % boundary
    return model, data


def _parts(boundary: bytes, data: bytes) -> list[_Part]:
    parts: list[_Part] = []
    name, value = bytearray(), bytearray()

    def begin_part() -> None:
        if len(parts) == MAX_PARTS:
            raise BodyError(f"the form has over {MAX_PARTS} parts")
        parts.append(_Part())

    def end_header() -> None:
        parts[-1].headers.append((bytes(name), bytes(value)))
        name.clear()
        value.clear()

    try:
        MultipartParser(
            boundary,
            {
                "on_part_begin": begin_part,
                "on_header_field": lambda chunk, start, end: name.extend(chunk[start:end]),
                "on_header_value": lambda chunk, start, end: value.extend(chunk[start:end]),
                "on_header_end": end_header,
                "on_part_data": lambda chunk, start, end: parts[-1].data.extend(chunk[start:end]),
            },
        ).write(data)
    except FormParserError as error:
        raise BodyError(str(error)) from None
    return parts
