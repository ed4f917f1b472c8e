"""Adds lines to a recording from a thread, so that no request waits for the disk. Counts those it cannot."""

import logging
from collections import deque
from contextlib import closing, suppress
from threading import Event, Thread

from kvrouter.telemetry.trace_file import TraceStream
from kvrouter.telemetry.trace_lines import with_gap

log = logging.getLogger("kvrouter.recorder")

MAX_BUFFERED_BYTES = 16 << 20
FLUSH_SECONDS = 0.25
CLOSE_SECONDS = 5.0


class Appender:
    def __init__(self, file: TraceStream) -> None:
        self._file = file
        self._lines: deque[bytes] = deque()
        # Only the caller's thread changes these.
        self._added_bytes = 0
        self._overflowed = 0
        # Only the writing thread changes these.
        self._done_bytes = 0
        self._written = 0
        self._failed = 0
        self._marked = 0
        self._repaired = False

        self._warned = False
        self._closing = Event()
        self._thread = Thread(target=self._run, name="kvrouter-recorder", daemon=True)
        self._thread.start()

    @property
    def lost(self) -> int:
        return self._overflowed + self._failed

    def add(self, line: bytes) -> None:
        if self._added_bytes - self._done_bytes + len(line) > MAX_BUFFERED_BYTES:
            self._overflowed += 1
            self._warn("the disk is too slow")
        else:
            self._added_bytes += len(line)
            self._lines.append(line)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)
        if self._lines or self._thread.is_alive():
            log.warning("The last requests are missing from %s: it could not be written.", self._file.name)
        if self.lost:
            log.warning(
                "%s lacks %d requests, and tells of %d of them.", self._file.name, self.lost, self._marked
            )

    def _run(self) -> None:
        with closing(self._file):
            self._flush()
            while not self._closing.wait(FLUSH_SECONDS):
                self._flush()
            self._flush()

    def _flush(self) -> None:
        if not self._file.take_over():
            return
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        written_before = self._written
        try:
            self._repair()
            if lines:
                self._append(lines)
        except OSError as error:
            self._failed += len(lines) - (self._written - written_before)
            self._warn(str(error.strerror))
        self._done_bytes += sum(map(len, lines))
        # A gap is marked at once, since no later line may ever fit. An idle router leaves the file alone.
        if self._done_bytes and self.lost > self._marked:
            with suppress(OSError):
                self._mark_gap()

    def _repair(self) -> None:
        if self._repaired:
            return
        if torn := self._file.repair():
            self._failed += torn
            log.warning("The last line of %s was cut short, and has been removed.", self._file.name)
        self._repaired = True

    def _append(self, lines: list[bytes]) -> None:
        gap = self.lost - self._marked
        first = lines[0]
        if gap:
            first = with_gap(first, gap) or first
        data = b"".join([first, *lines[1:]])
        taken = 0
        try:
            while taken < len(data):
                taken += self._file.write(memoryview(data)[taken:])
        except OSError:
            # Half a line would spoil the next one. It is counted with the rest, not as a torn line.
            self._repaired = False
            with suppress(OSError):
                self._file.trim(taken - data.rfind(b"\n", 0, taken) - 1)
                self._repaired = True
            raise
        finally:
            self._written += data.count(b"\n", 0, taken)
            if taken >= len(first):
                self._marked += gap

    def _mark_gap(self) -> None:
        gap = self.lost - self._marked
        # Only a line of this run is ever given up for the mark.
        dropped = self._file.mark_last_line(gap, may_drop_it=self._written > 0)
        if dropped is not None:
            self._written -= dropped
            self._failed += dropped
            self._marked += gap + dropped

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("Requests are missing from %s: %s. This is logged once.", self._file.name, cause)
