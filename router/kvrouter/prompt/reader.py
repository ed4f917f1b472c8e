"""Reads requests' prompts on the event loop, and keeps everything slow off it: loading, and long prompts."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import Full
from threading import Semaphore, Thread
from time import monotonic

from kvrouter.blocks import Prompt
from kvrouter.errors import InputError
from kvrouter.prompt.encoder import Encoder, load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter.protocols.request import ApiRequest

log = logging.getLogger("kvrouter.prompt")

# Up to these sizes a body is encoded on the loop: in 4 ms with tokenizers 0.23, and 1 ms with 1.0.
INLINE_BYTES = 8 << 10
COMPILED_INLINE_BYTES = 64 << 10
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
        self.doubted_until = 0.0
        self._next_attempt = 0.0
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
        self._executor = ThreadPoolExecutor(THREADS, thread_name_prefix="kvrouter-prompt")
        self._queue_places = Semaphore(MAX_QUEUED)  # the executor's own queue has no bound
        self._failures: set[type[Exception]] = set()

    def prepare(self, model: str, source: TokenizerSource) -> None:
        """Call whenever a base model is seen. It starts the load, or a retry if one is due."""
        self._seen[model] = monotonic()
        loader = self._loaders.get(model)
        if loader is None or loader.source != source:
            self._forget_others_long_gone(model)
            loader = self._loader_for(source)
            self._loaders[model] = loader
        loader.attempt_if_due()

    @property
    def loading(self) -> bool:
        return any(loader.loading for loader in self._loaders.values())

    def status(self) -> dict[str, str]:
        return {model: loader.status() for model, loader in self._loaders.items()}

    def encoder(self, model: str) -> Encoder | None:
        loader = self._loaders.get(model)
        if loader is None:
            return None
        return loader.encoder

    def doubt(self, model: str) -> None:
        """Its workers compute other tokens than these. They still serve to tell prompts apart."""
        if loader := self._loaders.get(model):
            loader.doubted_until = monotonic() + DOUBT_SECONDS

    async def read(self, request: ApiRequest, model: str, adapter: str, block_size: int = 0) -> Prompt:
        """Never raises, whatever the body holds. A long prompt is hashed off the loop too."""
        encoder = self._without_tokenizer
        loader = self._loaders.get(model)
        if loader:
            if loader.encoder is None and request.needs_tokenizer:
                await loader.wait_for_first_load()
            encoder = loader.encoder or encoder
        try:
            if request.size <= _inline_bytes(encoder):
                prompt = encoder.encode(request)
            else:
                job = partial(_encode_and_hash, encoder, request, model, adapter, block_size)
                prompt = await self._run_in_thread(job)
        except Exception as error:
            self._report(error)
            prompt = self._without_tokenizer.encode(request)
        prompt.adapter = adapter
        if loader and loader.doubted and request.needs_tokenizer:
            prompt.exact = 0
        return prompt

    def close(self) -> None:
        self._executor.shutdown(wait=False)

    def _forget_others_long_gone(self, model: str) -> None:
        now = self._seen[model]
        for name, seen in list(self._seen.items()):
            if now - seen > FORGET_SECONDS:
                del self._seen[name]
                del self._loaders[name]

    def _loader_for(self, source: TokenizerSource) -> _Loader:
        """Models with equal sources share one."""
        for loader in self._loaders.values():
            if loader.source == source:
                return loader
        return _Loader(source, self._load)

    async def _run_in_thread(self, job: Callable[[], Prompt]) -> Prompt:
        """Raises Full rather than wait for a place in the queue, and TimeoutError at the deadline."""
        if not self._queue_places.acquire(blocking=False):
            raise Full
        abandoned = False

        def run() -> Prompt:
            self._queue_places.release()
            if abandoned:
                return Prompt()
            return job()

        result = asyncio.get_running_loop().run_in_executor(self._executor, run)
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                # Shielded, since a cancelled job would leave the queue without giving its place back.
                return await asyncio.shield(result)
        finally:
            abandoned = True

    def _report(self, error: Exception) -> None:
        if type(error) in self._failures:
            return
        self._failures.add(type(error))
        why = "failed"
        if isinstance(error, TimeoutError | Full):
            why = "is too slow"
        log.warning(
            "A request is matched as text: tokenizing %s (%s). Others like it will not be logged.",
            why,
            type(error).__name__,
        )


def _inline_bytes(encoder: Encoder) -> int:
    if encoder.tokenizer and encoder.tokenizer.compiled:
        return COMPILED_INLINE_BYTES
    return INLINE_BYTES


def _encode_and_hash(
    encoder: Encoder, request: ApiRequest, model: str, adapter: str, block_size: int
) -> Prompt:
    prompt = encoder.encode(request)
    prompt.adapter = adapter
    if block_size:
        prompt.keys(model, block_size)
    return prompt
