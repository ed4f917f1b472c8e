"""The file behind a recording. It has one writer, holds whole lines, and tells of the lines that it lacks."""

import codecs
import fcntl
import logging
import os
from contextlib import ExitStack
from io import FileIO

from kvrouter.errors import InputError
from kvrouter.telemetry.trace_lines import BLANK, gap_of, is_torn, latest_timestamp, with_gap

log = logging.getLogger("kvrouter.recorder")

# Holds two of the longest lines.
_READ_BYTES = 2 << 20


class TraceStream:
    """A pipe or a device, which can only be added to."""

    # The latest timestamp that it held when it was opened.
    last_timestamp = 0

    def __init__(self, path: str) -> None:
        self.name = path
        self._appending = FileIO(path, "a")

    def take_over(self) -> bool:
        """False while a router that is stopping still writes here."""
        return True

    def hand_over(self) -> None:
        """Lets the next router start."""

    def repair(self) -> int:
        """Makes it ready for a new line, and gives the number of torn lines that this removed."""
        return 0

    def write(self, data: memoryview) -> int:
        """Gives the number of bytes that it took."""
        return self._appending.write(data)

    def trim(self, size: int) -> None:
        """Takes back the last bytes that were written."""

    def mark_last_line(self, lost: int, *, may_drop_it: bool) -> int | None:
        """Marks a gap at the end. Gives the number of lines that this cost, or None if it is not marked."""
        return None

    def close(self) -> None:
        self._appending.close()


class TraceFile(TraceStream):
    """A running router locks it exclusively. One that is stopping holds a shared lock."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        with ExitStack() as on_error:
            on_error.callback(self._appending.close)
            # A descriptor that appends cannot write anywhere else.
            self._editing = on_error.enter_context(FileIO(path, "r+"))
            self._owned = self._lock(fcntl.LOCK_EX)
            if not self._owned and not self._lock(fcntl.LOCK_SH):
                raise InputError("another router is recording to it. Give each router a file of its own")
            self.last_timestamp = max(latest_timestamp(self._head()), latest_timestamp(self._tail()[1]))
            on_error.pop_all()

    def take_over(self) -> bool:
        self._owned = self._owned or self._lock(fcntl.LOCK_EX)
        return self._owned

    def hand_over(self) -> None:
        if self._owned:
            self._lock(fcntl.LOCK_SH)

    def repair(self) -> int:
        offset, tail = self._tail()
        whole = tail.rfind(b"\n") + 1
        rest = tail[whole:].strip(BLANK)
        if rest and not is_torn(rest):
            self._appending.write(b"\n")
            return 0
        if whole < len(tail):
            self._editing.truncate(offset + whole)
        if rest:
            return 1
        return 0

    def trim(self, size: int) -> None:
        if size:
            self._editing.truncate(self._appending.tell() - size)

    def mark_last_line(self, lost: int, *, may_drop_it: bool) -> int | None:
        offset, tail = self._tail()
        marked = with_gap(tail, lost)
        if marked and self._rewrite(offset, tail, marked):
            return 0
        # The disk has no room even for the mark, so the last line gives up its own.
        earlier, _, last = tail.rstrip().rpartition(b"\n")
        marked = with_gap(earlier, lost + 1 + gap_of(last))
        if may_drop_it and marked and self._rewrite(offset, tail, marked):
            return 1
        return None

    def close(self) -> None:
        self._editing.close()
        super().close()

    def _rewrite(self, offset: int, old: bytes, new: bytes) -> bool:
        """Changes the file's end so that it is readable at every step. False if there is no room."""
        # Room that was given back might be gone when the count grows by a digit.
        new = new[:-1].ljust(len(old) - 1) + b"\n"
        missing = len(new) - len(old)
        try:
            while missing:
                missing -= self._appending.write(b" " * missing)
        except OSError:
            self._editing.truncate(offset + len(old))
            return False
        last_line = new.rfind(b"\n", 0, -1) + 1
        os.pwrite(self._editing.fileno(), new[last_line:], offset + last_line)
        return True

    def _lock(self, kind: int) -> bool:
        try:
            fcntl.flock(self._editing, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            log.warning("Cannot lock %s against a second router: %s.", self.name, error.strerror)
        return True

    def _head(self) -> bytes:
        """The first lines."""
        _, head = self._lines_from(0)
        return head.rpartition(b"\n")[0] or head

    def _tail(self) -> tuple[int, bytes]:
        """The last lines, and where they start."""
        size = os.fstat(self._editing.fileno()).st_size
        return self._lines_from(max(size - _READ_BYTES, 0))

    def _lines_from(self, offset: int) -> tuple[int, bytes]:
        """Where the first line after an offset starts, and the bytes from there."""
        data = os.pread(self._editing.fileno(), _READ_BYTES, offset)
        lines = data.removeprefix(codecs.BOM_UTF8)
        if offset:
            lines = data[data.find(b"\n") + 1 :]
        return offset + len(data) - len(lines), lines


def open_trace(name: str) -> TraceStream:
    """Changes nothing in a file that exists. Raises InputError."""
    path = os.path.expanduser(name)
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            return TraceStream(path)
        return TraceFile(path)
    except OSError as error:
        raise InputError(f"cannot record to {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"cannot record to {path}: {error}") from None
