"""Loads one tokenizer in a thread, and tries again while it fails."""

import asyncio
import logging
from collections.abc import Callable
from threading import Thread
from time import monotonic

from kvrouter.errors import InputError
from kvrouter.prompt.encoder import Encoder
from kvrouter.prompt.files import TokenizerSource

log = logging.getLogger("kvrouter.prompt")

# So long after a first load begins, a request waits for it rather than miss a warm cache.
FIRST_LOAD_SECONDS = 2.0
MIN_RETRY_SECONDS = 5.0
MAX_RETRY_SECONDS = 300.0
MAX_CAUSE_CHARS = 400


class Loader:
    """One source's encoder, and the attempts to load it."""

    def __init__(self, source: TokenizerSource, load: Callable[[TokenizerSource], Encoder]) -> None:
        self.source = source
        self.encoder: Encoder | None = None
        self.failure = ""
        self.began = monotonic()
        self._load = load
        self.doubted_until = 0.0
        self._next_attempt = 0.0
        self._back_off = MIN_RETRY_SECONDS

    @property
    def loading(self) -> bool:
        return self.encoder is None and not self.failure

    @property
    def doubted(self) -> bool:
        return monotonic() < self.doubted_until

    @property
    def renders_chats(self) -> bool:
        return self.encoder is not None and self.encoder.chat_format is not None and not self.doubted

    def status(self) -> str:
        if self.doubted:
            flags = "--chat-template, --tokenizer and --tokenizer-revision"
            return f"text: the workers compute other tokens (check {flags})"
        if self.loading:
            return "loading"
        if self.encoder is None:
            return f"text: no tokenizer ({self.failure})"
        if self.failure and self.encoder.status != "exact":
            return f"{self.encoder.status} (the cache may lack a file: {self.failure})"
        return self.encoder.status

    async def wait_for_first_load(self) -> None:
        while self.loading and monotonic() < self.began + FIRST_LOAD_SECONDS:
            await asyncio.sleep(0.01)

    def attempt_if_due(self) -> None:
        if monotonic() >= self._next_attempt:
            self._next_attempt = float("inf")
            Thread(target=self._attempt, name="kvrouter-tokenizer", daemon=True).start()

    def _attempt(self) -> None:
        try:
            if self.encoder is not None:
                # Loading the cache's files again would gain nothing, so first the hub must answer.
                from kvrouter.prompt.hub import download

                download(self.source.location, self.source.revision)
            self.encoder = self._load(self.source)
        except Exception as error:
            self._retry_later(_cause(error))
            return
        if self.encoder.hub_problem:
            self._retry_later(self.encoder.hub_problem)
        else:
            self.failure = ""
            log.info("Loaded the tokenizer from %s.", self.source.location)

    def _retry_later(self, cause: str) -> None:
        # What follows a colon is a library's detail, which may differ at each attempt.
        if cause.partition(":")[0] != self.failure.partition(":")[0]:
            outcome = (
                "Until one loads, a worker is asked for its prompts' tokens, or they are matched as text"
            )
            if self.encoder is not None:
                outcome = "The cached one is used meanwhile"
            log.warning("No tokenizer from %s (%s). %s.", self.source.location, cause, outcome)
        self._next_attempt = monotonic() + self._back_off
        self._back_off = min(2 * self._back_off, MAX_RETRY_SECONDS)
        self.failure = cause


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())[:MAX_CAUSE_CHARS]
    if isinstance(error, InputError):  # it names its own remedy
        return text
    return f"{type(error).__name__}: {text}; name a folder or hub id with --tokenizer"
