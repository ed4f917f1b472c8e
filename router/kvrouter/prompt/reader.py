"""Reads requests' prompts on the event loop, and keeps everything slow off it: loading, and long prompts."""

import asyncio
import logging
from collections.abc import Callable
from queue import Full
from threading import Thread
from time import monotonic

from kvrouter.blocks import Prompt
from kvrouter.errors import InputError
from kvrouter.prompt.encoder import Encoder, load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter.prompt.pool import Pool
from kvrouter.protocols.request import ApiRequest

__all__ = ["PromptReader", "TokenizerSource"]

log = logging.getLogger("kvrouter.prompt")

# Up to these sizes a body is encoded on the loop: in 4 ms with tokenizers 0.23, and 1 ms with 1.0.
INLINE_BYTES, COMPILED_INLINE_BYTES = 8 << 10, 64 << 10
THREADS = 2
MAX_QUEUED = 64
DEADLINE_SECONDS = 1.0
# So long after a first load begins, a request waits for it rather than miss a warm cache.
FIRST_LOAD_SECONDS = 2.0
MIN_RETRY_SECONDS = 5.0
MAX_RETRY_SECONDS = 300.0
# When a new model appears, those that discovery has not seen for this long are dropped.
FORGET_SECONDS = 3600.0
DOUBT_SECONDS = 1800.0
MAX_CAUSE_CHARS = 400


class _Loader:
    """One source's encoder, and the attempts to load it."""

    def __init__(self, source: TokenizerSource, load: Callable[[TokenizerSource], Encoder]) -> None:
        self.source = source
        self.encoder: Encoder | None = None
        self.failure = ""
        self.began = monotonic()
        self._load = load
        self._next_attempt = self.doubted_until = 0.0
        self._back_off = MIN_RETRY_SECONDS

    @property
    def loading(self) -> bool:
        return self.encoder is None and not self.failure

    @property
    def doubted(self) -> bool:
        return monotonic() < self.doubted_until

    def status(self) -> str:
        if self.doubted:
            flags = "--chat-template, --tokenizer and --tokenizer-revision"
            return f"text: the workers compute other tokens (check {flags})"
        if self.encoder is None:
            return f"text: no tokenizer ({self.failure})" if self.failure else "loading"
        if self.failure and self.encoder.status != "exact":
            return f"{self.encoder.status} (the cache may lack a file: {self.failure})"
        return self.encoder.status

    async def first_load(self, needed: bool) -> Encoder | None:
        while needed and self.loading and monotonic() < self.began + FIRST_LOAD_SECONDS:
            await asyncio.sleep(0.01)
        return self.encoder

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
            outcome = "Its prompts are matched as text until one loads"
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


class PromptReader:
    def __init__(self, load: Callable[[TokenizerSource], Encoder] = load_encoder) -> None:
        self._load = load
        self._loaders: dict[str, _Loader] = {}
        self._seen: dict[str, float] = {}
        self._without_tokenizer = Encoder()
        self._pool: Pool[Prompt] = Pool(THREADS, MAX_QUEUED)
        self._failures: set[type[Exception]] = set()

    def prepare(self, model: str, source: TokenizerSource) -> None:
        """Call whenever a base model is seen. It starts the load, or a retry if one is due."""
        now = self._seen[model] = monotonic()
        loader = self._loaders.get(model)
        if loader is None or loader.source != source:
            for stale in [name for name, seen in self._seen.items() if now - seen > FORGET_SECONDS]:
                del self._seen[stale], self._loaders[stale]
            shared = (other for other in self._loaders.values() if other.source == source)
            loader = self._loaders[model] = next(shared, None) or _Loader(source, self._load)
        loader.attempt_if_due()

    @property
    def loading(self) -> bool:
        return any(loader.loading for loader in self._loaders.values())

    def status(self) -> dict[str, str]:
        return {model: loader.status() for model, loader in self._loaders.items()}

    def encoder(self, model: str) -> Encoder | None:
        loader = self._loaders.get(model)
        return loader.encoder if loader else None

    def doubt(self, model: str) -> None:
        """Its workers compute other tokens than these. They still serve to tell prompts apart."""
        if loader := self._loaders.get(model):
            loader.doubted_until = monotonic() + DOUBT_SECONDS

    async def read(self, request: ApiRequest, model: str, adapter: str, block_size: int = 0) -> Prompt:
        """Never raises, whatever the body holds. A long prompt is hashed off the loop too."""
        encoder = self._without_tokenizer
        if loader := self._loaders.get(model):
            encoder = loader.encoder or await loader.first_load(request.needs_tokenizer) or encoder
        compiled = encoder.tokenizer and encoder.tokenizer.compiled
        try:
            if request.size <= (COMPILED_INLINE_BYTES if compiled else INLINE_BYTES):
                prompt = encoder.encode(request)
            else:
                job = self._pool.submit(
                    lambda: _with_keys(encoder.encode(request), model, adapter, block_size)
                )
                async with asyncio.timeout(DEADLINE_SECONDS):
                    prompt = await asyncio.wrap_future(job)
        except Exception as error:
            self._report(error)
            prompt = self._without_tokenizer.encode(request)
        prompt.adapter = adapter
        if loader and loader.doubted_until and loader.doubted and request.needs_tokenizer:
            prompt.exact = 0
        return prompt

    def close(self) -> None:
        self._pool.close()

    def _report(self, error: Exception) -> None:
        if type(error) not in self._failures:
            self._failures.add(type(error))
            why = "is too slow" if isinstance(error, TimeoutError | Full) else "failed"
            log.warning(
                "A request is matched as text: tokenizing %s (%s). Others like it will not be logged.",
                why,
                type(error).__name__,
            )


def _with_keys(prompt: Prompt, model: str, adapter: str, block_size: int) -> Prompt:
    prompt.adapter = adapter
    if block_size:
        prompt.keys(model, block_size)
    return prompt
