"""Reads Mooncake traces: one request a line, as JSON."""

import codecs
import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Annotated

import msgspec

from kvrouter.errors import InputError
from kvrouter_loadtest.workload import MAX_ID, MAX_TOKENS, Session, Turn, Workload

BLOCK_SIZE = 512
# A file with no line breaks is no trace, and need not be read whole to say so.
_MAX_LINE_BYTES = 1 << 26


class Request(msgspec.Struct, gc=False):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: tuple[int, ...]
    session: int | str | None = None


@dataclass(frozen=True, slots=True)
class Trace:
    """Requests in time order, each with an id for every block of its prompt."""

    requests: list[Request]
    block_size: int

    def workload(self) -> Workload:
        """It starts at time 0."""
        sessions: dict[object, list[Request]] = {}
        for request in self.requests:
            sessions.setdefault(object() if request.session is None else request.session, []).append(request)
        return Workload(tuple(map(self._session, sessions.values())), self.block_size)

    def _session(self, requests: list[Request]) -> Session:
        turns = (
            # An engine always generates a token.
            Turn(
                now.input_length,
                now.output_length or 1,
                now.hash_ids,
                (now.timestamp - last.timestamp) / 1000,
            )
            for last, now in zip([requests[0], *requests], requests, strict=False)
        )
        return Session((requests[0].timestamp - self.requests[0].timestamp) / 1000, tuple(turns))


def read_trace(path: Path, block_size: int = BLOCK_SIZE) -> Trace:
    """Raises InputError."""
    try:
        lines = dict(_lines(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not lines:
        raise InputError(f"{path} has no requests")
    for number, request in lines.items():
        if not _fits(request, block_size):
            raise InputError(f"{path}, line {number}: {_misfit(request, block_size, list(lines.values()))}")
    requests = sorted(lines.values(), key=lambda request: request.timestamp)
    _complete_ids(requests, block_size)
    return Trace(requests, block_size)


def _lines(path: Path) -> Iterator[tuple[int, Request]]:
    # Not strict, since data frames write whole numbers as 12.0.
    decode = msgspec.json.Decoder(Request, strict=False).decode
    with path.open("rb") as raw:
        utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        with io.TextIOWrapper(raw, "utf-16" if utf16 else "utf-8", errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), ""), 1):
                if not (text := line.lstrip("\ufeff").strip()):
                    continue
                try:
                    yield number, decode(text)
                except msgspec.ValidationError as error:
                    raise InputError(f"{path}, line {number}: {error}") from None
                except (msgspec.DecodeError, RecursionError) as error:
                    hint = "a trace has one JSON object on each line"
                    raise InputError(f"{path}, line {number}: {error}; {hint}") from None


def _fits(request: Request, block_size: int) -> bool:
    """Some traces give a partial last block no id."""
    return abs(len(request.hash_ids) * block_size - request.input_length) < block_size


def _misfit(request: Request, block_size: int, requests: list[Request]) -> str:
    found, needed = len(request.hash_ids), -(-request.input_length // block_size)
    text = f"{request.input_length} tokens need {needed} hash_ids in blocks of {block_size}, not {found}"
    longest = max(requests, key=lambda request: len(request.hash_ids))
    least = -(-longest.input_length // max(len(longest.hash_ids), 1))
    for size in (1 << (least - 1).bit_length(), least):
        if all(_fits(request, size) for request in requests):
            return f"{text}; every line fits --trace-block-size {size}"
    return text


def _complete_ids(requests: list[Request], block_size: int) -> None:
    """Brings ids into the range that a prompt can spell out, and gives one to each block that has none."""
    ids = dict.fromkeys(chain.from_iterable(request.hash_ids for request in requests), 0)
    unused = max(ids, default=0) + 1
    if min(ids, default=0) < 0 or unused + len(requests) > MAX_ID:
        ids, unused = dict(zip(ids, count())), len(ids)
        for request in requests:
            request.hash_ids = tuple(map(ids.__getitem__, request.hash_ids))
    for new_id, request in enumerate(requests, unused):
        if len(request.hash_ids) * block_size < request.input_length:
            request.hash_ids += (new_id,)
