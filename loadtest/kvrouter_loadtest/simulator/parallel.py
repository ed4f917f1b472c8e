"""Simulations on all cores."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import TypeVar

from kvrouter.errors import InputError

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


def in_parallel(function: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> Iterator[_Result]:
    """Results in order. Ctrl-C ends the children without a traceback."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Not forked: the progress bar has a thread.
    context = multiprocessing.get_context("spawn")
    size = max(1, min(cores, len(tasks)))
    with ProcessPoolExecutor(size, context, signal.signal, (signal.SIGINT, signal.SIG_DFL)) as pool:
        try:
            yield from pool.map(function, tasks)
        except BrokenExecutor:
            raise InputError("a simulation's process was killed, perhaps for lack of memory") from None
