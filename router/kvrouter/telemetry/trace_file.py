"""The file behind a recording. It is only ever added to, and only in whole lines."""

import logging
import os
import re
from collections import deque
from contextlib import suppress
from io import FileIO
from pathlib import Path
from threading import Event, Thread

from kvrouter.errors import InputError

log = logging.getLogger("kvrouter.recorder")

MAX_BUFFERED_BYTES = 16 << 20
FLUSH_SECONDS = 0.25
CLOSE_SECONDS = 5.0
_TIMESTAMP = re.compile(rb'"timestamp"\s*:\s*(\d{1,15})')
# Holds the longest line.
_TAIL_BYTES = 1 << 20


class Appender:
    """Appends whole lines from a thread, so that no request waits for the disk."""

    def __init__(self, file: FileIO) -> None:
        self._file = file
        self._lines: deque[bytes] = deque()
        # Each has one thread that changes it.
        self._added_bytes = self._done_bytes = 0
        self._warned = False
        self._closing = Event()
        self._thread = Thread(target=self._run, name="kvrouter-recorder", daemon=True)
        self._thread.start()

    def add(self, line: bytes) -> None:
        if self._added_bytes - self._done_bytes + len(line) > MAX_BUFFERED_BYTES:
            self._lost("the disk is too slow")
        else:
            self._added_bytes += len(line)
            self._lines.append(line)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._lost("the disk is too slow")

    def _run(self) -> None:
        with self._file:
            while not self._closing.wait(FLUSH_SECONDS):
                self._flush()
            self._flush()

    def _flush(self) -> None:
        data, written = b"".join([self._lines.popleft() for _ in range(len(self._lines))]), 0
        try:
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            self._lost(str(error.strerror))
            # Half a line would spoil the file.
            if torn := written - data.rfind(b"\n", 0, written) - 1:
                with suppress(OSError):
                    self._file.truncate(self._file.tell() - torn)
        self._done_bytes += len(data)

    def _lost(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("Requests are missing from %s: %s. This is logged once.", self._file.name, cause)


def open_trace(name: str) -> tuple[FileIO, int]:
    """The file, ready for a new line, and the latest timestamp near its end."""
    path, tail = Path(os.path.expanduser(name)), b""
    try:
        if path.is_file():
            with path.open("rb") as existing:
                existing.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
                tail = existing.read(_TAIL_BYTES)
        timestamps = _TIMESTAMP.findall(tail)
        if tail.strip() and not (timestamps and b'"hash_ids"' in tail):
            raise InputError(f"cannot record to {path}: it holds something other than a trace")
        file = FileIO(str(path), "a")
    except OSError as error:
        raise InputError(f"cannot record to {path}: {error.strerror}") from None
    if tail and not tail.endswith(b"\n"):
        with suppress(OSError):  # the appender reports a full disk
            file.write(b"\n")
    return file, max(map(int, timestamps), default=0)
