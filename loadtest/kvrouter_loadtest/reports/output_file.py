"""The one way in which the lab writes a user's file: only over its own kind, and whole or not at all."""

import errno
import fcntl
import os
import secrets
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvrouter.errors import InputError

# Enough of a file to tell its kind.
HEAD_BYTES = 1 << 20
STDOUT = 1
STDERR = 2


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    # Whether a file that starts with these bytes is of this kind.
    recognizes: Callable[[bytes], bool]


@dataclass(frozen=True, slots=True)
class OutputFile:
    """No command reads the kind of file that it writes, so its inputs are safe under any name or link."""

    path: Path
    kind: Kind

    @property
    def takes_stdout(self) -> bool:
        """Whether anything else that is printed would end up inside this output."""
        return self._descriptor() == STDOUT and not self.path.is_char_device()

    def check(self) -> None:
        """Call before the work, whose result would otherwise have nowhere to go. Raises InputError."""
        try:
            if self._is_stream():
                return
            target = self._replaceable_target()
            tempfile.TemporaryFile(dir=target.parent).close()
        except OSError as error:
            raise self._refusal(error.strerror) from None

    def write(self, data: bytes) -> None:
        """Raises InputError, and then the old file is as it was."""
        try:
            if self._is_stream():
                self._write_through(data)
            else:
                # Checked again, as a file may have come there during the work.
                _replace(self._replaceable_target(), data)
        except OSError as error:
            raise self._refusal(error.strerror) from None

    def _descriptor(self) -> int | None:
        for descriptor in (STDOUT, STDERR):
            with suppress(OSError):
                if os.path.samestat(self.path.stat(), os.fstat(descriptor)):
                    return descriptor
        return None

    def _is_stream(self) -> bool:
        return self._descriptor() is not None or self.path.is_fifo() or self.path.is_char_device()

    def _write_through(self, data: bytes) -> None:
        # Opening /dev/stdout by name would empty the file that the shell appends to.
        descriptor = self._descriptor()
        with open(descriptor or self.path, "wb", closefd=descriptor is None) as stream:
            stream.write(data)

    def _replaceable_target(self) -> Path:
        """The file behind any symbolic links, which stay links."""
        target = Path(os.path.realpath(self.path))
        if not target.parent.is_dir():
            raise self._refusal(f"there is no folder {target.parent}")
        try:
            mode = target.stat().st_mode
        except FileNotFoundError:
            return target
        if stat.S_ISDIR(mode):
            raise self._refusal("it is a folder")
        if not stat.S_ISREG(mode):
            raise self._refusal("it is neither a file nor a pipe")
        with target.open("rb") as existing:
            head = existing.read(HEAD_BYTES)
            if not head and _is_locked(existing.fileno()):
                raise self._refusal("another program is writing to it")
        if head and not self.kind.recognizes(head):
            raise self._refusal(
                f"it holds something other than {self.kind.name}. Choose another name, or delete it first"
            )
        # A rename asks only the folder for permission.
        if not os.access(target, os.W_OK):
            raise self._refusal(os.strerror(errno.EACCES))
        return target

    def _refusal(self, cause: str | None) -> InputError:
        return InputError(f"cannot write {self.path}: {cause}")


def _is_locked(descriptor: int) -> bool:
    """A recording is empty until its first request, but its router holds a lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _replace(target: Path, data: bytes) -> None:
    aside = target.with_name(f".kvrouter-{secrets.token_hex(8)}.tmp")
    try:
        with aside.open("xb") as file:
            _copy_access(target, file.fileno())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        aside.replace(target)
    finally:
        aside.unlink(missing_ok=True)


def _copy_access(source: Path, descriptor: int) -> None:
    try:
        old = source.stat()
    except FileNotFoundError:
        return
    # Only root may give a file away, and some file systems have no owners or modes.
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)
    with suppress(PermissionError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def save_spare_copy(data: bytes, suffix: str) -> Path | None:
    """Keeps a result that could not go where it was meant to, in the temporary folder if that has room."""
    try:
        descriptor, name = tempfile.mkstemp(suffix, "kvrouter-")
    except OSError:
        return None
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
    except OSError:
        os.unlink(name)
        return None
    return Path(name)
