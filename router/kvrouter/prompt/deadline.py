"""Lets work on a prompt give up by itself, since nothing can interrupt a thread or the event loop."""

from collections.abc import Callable
from contextvars import ContextVar
from math import inf
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

_deadline = ContextVar("deadline", default=inf)


def run_until(deadline: float, job: Callable[[], T]) -> T | None:
    """None if the job calls `check_deadline` after that time.

    An error would carry all that the job has decoded to the event loop, to be freed there.
    """
    token = _deadline.set(deadline)
    try:
        return job()
    except TimeoutError:
        return None
    finally:
        _deadline.reset(token)


def check_deadline() -> None:
    if monotonic() > _deadline.get():
        raise TimeoutError
