"""A few threads behind a bounded queue. Unlike ThreadPoolExecutor's, a stuck one cannot hold up exit."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import Full, SimpleQueue
from threading import Thread
from typing import Generic, TypeVar

T = TypeVar("T")


class Pool(Generic[T]):
    def __init__(self, threads: int, max_queued: int) -> None:
        self._size = threads
        self._max_queued = max_queued
        self._threads = 0
        self._jobs: SimpleQueue[tuple[Future[T], Callable[[], T]] | None] = SimpleQueue()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Raises queue.Full rather than wait. A job cancelled while queued is never run."""
        if self._jobs.qsize() >= self._max_queued:
            raise Full
        if self._threads < self._size:
            self._threads += 1
            Thread(target=self._work, name="kvrouter-prompt", daemon=True).start()
        future: Future[T] = Future()
        self._jobs.put((future, job))
        return future

    def close(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)
        self._threads = self._max_queued = 0

    def _work(self) -> None:
        while self._run_one():
            pass

    def _run_one(self) -> bool:
        """A call of its own, so that an idle thread does not keep its last request's body alive."""
        if (entry := self._jobs.get()) is None:
            return False
        future, job = entry
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
        return True
