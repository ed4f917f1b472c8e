"""Runs the router as several processes on one port."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from kvrouter.errors import InputError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Sibling:
    """One of the processes. They reach one another through sockets in a private folder."""

    number: int
    count: int
    folder: str
    lifeline: int  # becomes readable when it is time to stop

    def sockets(self, purpose: str) -> tuple[str, list[str]]:
        """Its own, and the others'."""
        paths = [f"{self.folder}/{purpose}-{number}" for number in range(self.count)]
        own = paths.pop(self.number)
        return own, paths

    def mark_ready(self) -> None:
        Path(self.folder, f"ready-{self.number}").touch()

    def all_ready(self) -> bool:
        return all(Path(self.folder, f"ready-{number}").exists() for number in range(self.count))


def supervise(count: int, serve: Callable[[Sibling], None], started: Callable[[], None]) -> int:
    """All stop when one does, so that whatever restarts the router sees it."""
    awaited = {*STOP_SIGNALS, signal.SIGCHLD, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    lifeline, held = os.pipe()
    with TemporaryDirectory(prefix="kvrouter-") as folder:
        children = {_fork(serve, Sibling(number, count, folder, lifeline), held) for number in range(count)}
        started()
        failed = False
        stopping = False
        while children:
            number = signal.sigwait(awaited)
            told_to_stop = number in STOP_SIGNALS
            if number == signal.SIGHUP:
                _signal_all(children, signal.SIGHUP)
            elif told_to_stop and stopping:
                _signal_all(children, signal.SIGKILL)
            if any(_reap(children)):
                failed = True
            one_has_ended = len(children) < count
            if not stopping and (told_to_stop or one_has_ended):
                stopping = True
                os.close(held)
    return int(failed)


def _signal_all(children: set[int], number: int) -> None:
    for child in children:
        os.kill(child, number)


def _reap(children: set[int]) -> list[int]:
    """Takes those that have ended out of the set, and returns their statuses."""
    statuses = []
    while children:
        child, status = os.waitpid(-1, os.WNOHANG)
        if not child:
            break
        children.discard(child)
        statuses.append(status)
    return statuses


def _fork(serve: Callable[[Sibling], None], sibling: Sibling, held: int) -> int:
    """The child keeps the signals blocked: a terminal sends them to all, and they must count once."""
    if child := os.fork():
        return child
    try:
        os.close(held)
        serve(sibling)
    except InputError as error:
        print(f"kvrouter serve: {error}", file=sys.stderr)
        os._exit(2)
    except BaseException:
        traceback.print_exc(file=sys.stderr)
        os._exit(1)
    os._exit(0)
