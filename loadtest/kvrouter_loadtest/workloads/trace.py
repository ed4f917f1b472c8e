"""Reads Mooncake traces: one request a line, as JSON."""

import codecs
import io
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated

import msgspec

from kvrouter.errors import InputError
from kvrouter.telemetry.trace_lines import BLANK, BLOCK_SIZE, is_torn, pieces_of
from kvrouter_loadtest.workloads.trace_times import UNIT_MILLISECONDS, check_unit, refuse_outliers
from kvrouter_loadtest.workloads.workload import MAX_ID, MAX_TOKENS, Session, Turn, Workload

MAX_REQUESTS = 10_000_000
# A file with no line breaks is no trace, and need not be read whole to say so.
MAX_LINE_CHARACTERS = 1 << 26
# A crash tears one line. Beyond this many, and one line in a hundred, something else has cut the file.
MAX_TORN_LINES = 10


class Request(msgspec.Struct, gc=False):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e19)]  # milliseconds, once it has been read
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: tuple[int, ...]
    session: int | str | None = None
    # The recorder's mark: so many requests next to this one could not be written.
    lost_requests: Annotated[int, msgspec.Meta(ge=0)] = 0


# Not strict, since data frames write whole numbers as 12.0.
_decode = msgspec.json.Decoder(Request, strict=False).decode
_HINT = "a trace has one JSON object on each line"


@dataclass(frozen=True, slots=True)
class Trace:
    """Requests in time order, each with an id for every block of its prompt."""

    requests: list[Request]
    block_size: int
    # Those that a recording marks as missing, and one for each torn line.
    lost_requests: int = 0
    warnings: tuple[str, ...] = ()

    def workload(self) -> Workload:
        """It starts at time 0."""
        sessions: dict[object, list[Request]] = {}
        for request in self.requests:
            name: object = request.session
            if name is None:
                name = object()  # a session of its own
            sessions.setdefault(name, []).append(request)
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


def read_trace(path: Path, block_size: int = BLOCK_SIZE, time_unit: str | None = None) -> Trace:
    """Tells of missing requests on stderr, so that no caller can forget to. Raises InputError."""
    numbered, torn = _read_requests(path)
    requests = [request for _, request in numbered]
    for number, request in numbered:
        if not _fits(request, block_size):
            raise InputError(f"{path}, line {number}: {_misfit(request, block_size, requests)}")
    warnings = tuple(_warnings(path, numbered, torn))

    numbered.sort(key=lambda each: each[1].timestamp)
    requests = [request for _, request in numbered]
    if time_unit:
        for request in requests:
            request.timestamp *= UNIT_MILLISECONDS[time_unit]
    times = [request.timestamp for request in requests]
    if not time_unit and not _is_recording(requests):
        check_unit(path, times, sum(request.input_length for request in requests))
    refuse_outliers(path, times, [number for number, _ in numbered])

    _complete_ids(requests, block_size)
    for text in warnings:
        print(text, file=sys.stderr)
    lost = len(torn) + sum(request.lost_requests for request in requests)
    return Trace(requests, block_size, lost, warnings)


def _read_requests(path: Path) -> tuple[list[tuple[int, Request]], list[int]]:
    """The requests with their line numbers, and the numbers of the torn lines."""
    numbered: list[tuple[int, Request]] = []
    torn: list[int] = []
    for number, line in _lines(path):
        try:
            numbered.append((number, _request(line)))
        except InputError as error:
            pieces = pieces_of(line)
            if not is_torn(pieces[0]):
                raise InputError(f"{path}, line {number}: {error}") from None
            torn.append(number)
            with suppress(InputError):
                numbered.append((number, _request(pieces[-1])))
        if len(numbered) + len(torn) > MAX_REQUESTS:
            raise InputError(f"{path} is over the limit of {MAX_REQUESTS:,} requests")
    if torn and (not numbered or len(torn) > max(MAX_TORN_LINES, len(numbered) // 100)):
        raise InputError(
            f"{path}, line {torn[0]}: it is truncated; {len(torn):,} such lines leave too little"
        )
    if not numbered:
        raise InputError(f"{path} has no requests")
    return numbered, torn


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank, in UTF-8."""
    try:
        with path.open("rb") as raw:
            utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(raw, "utf-16" if utf16 else "utf-8", errors="replace") as file:
                for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                    if len(line) > MAX_LINE_CHARACTERS:
                        limit = f"the limit of {MAX_LINE_CHARACTERS:,} characters"
                        raise InputError(f"{path}, line {number}: it is over {limit}; {_HINT}")
                    if text := line.lstrip("\ufeff").strip().encode().strip(BLANK):
                        yield number, text
                        # Read on, the rest of a line that the recorder is still writing would seem a new one.
                        if not line.endswith("\n"):
                            return
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _request(line: bytes) -> Request:
    try:
        request = _decode(line)
    except msgspec.ValidationError as error:
        if line.startswith(b"{"):
            raise InputError(str(error)) from None
        raise InputError(f"{error}; {_HINT}") from None
    except msgspec.DecodeError as error:
        raise InputError(f"{error}; {_HINT}") from None
    except RecursionError:
        raise InputError("its JSON is nested too deeply") from None
    # Names that differ only in the bytes that were replaced would become one session.
    if isinstance(request.session, str) and "\ufffd" in request.session:
        raise InputError("its session is not UTF-8; save the file as UTF-8")
    return request


def _warnings(path: Path, numbered: list[tuple[int, Request]], torn: list[int]) -> Iterator[str]:
    if torn:
        places = ", ".join(map(str, torn[:MAX_TORN_LINES]))
        yield f"{path}: skipped {len(torn):,} torn line(s), cut short while being written: line {places}."
    gaps = {number: request.lost_requests for number, request in numbered if request.lost_requests}
    if gaps:
        yield (
            f"{path}: {sum(gaps.values()):,} request(s) are missing from this recording, in {len(gaps):,} "
            f"gap(s) from line {min(gaps)} on, so the real load was higher."
        )


def _is_recording(requests: list[Request]) -> bool:
    """The router writes whole milliseconds, and its block ids are digests of 48 bits."""
    if not all(request.timestamp.is_integer() for request in requests):
        return False
    largest_id = max(chain.from_iterable(each.hash_ids for each in requests), default=0)
    return 2**32 <= largest_id < 2**48


def _fits(request: Request, block_size: int) -> bool:
    """Some traces give a partial last block no id."""
    return abs(len(request.hash_ids) * block_size - request.input_length) < block_size


def _misfit(request: Request, block_size: int, requests: list[Request]) -> str:
    found = len(request.hash_ids)
    needed = math.ceil(request.input_length / block_size)
    text = f"{request.input_length} tokens need {needed} hash_ids in blocks of {block_size}, not {found}"
    longest = max(requests, key=lambda request: len(request.hash_ids))
    least = math.ceil(longest.input_length / max(len(longest.hash_ids), 1))
    power_of_two = 1 << (least - 1).bit_length()
    for size in (power_of_two, least):
        if all(_fits(request, size) for request in requests):
            return f"{text}; every line fits --trace-block-size {size}"
    return text


def _complete_ids(requests: list[Request], block_size: int) -> None:
    """Brings ids into the range that a prompt can spell out, and gives one to each block that has none."""
    ids = dict.fromkeys(chain.from_iterable(request.hash_ids for request in requests))
    unused = max(ids, default=0) + 1
    if min(ids, default=0) < 0 or unused + len(requests) > MAX_ID:
        renumbered = {old: new for new, old in enumerate(ids)}
        unused = len(ids)
        for request in requests:
            request.hash_ids = tuple(renumbered[old] for old in request.hash_ids)
    for new_id, request in enumerate(requests, unused):
        if len(request.hash_ids) * block_size < request.input_length:
            request.hash_ids += (new_id,)
