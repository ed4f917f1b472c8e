"""Reads requests' prompts on the event loop, and keeps everything slow off it: loading, and long prompts."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import Full
from threading import Semaphore
from time import monotonic
from typing import TypeVar

from kvrouter.blocks import Prompt
from kvrouter.prompt.deadline import run_until
from kvrouter.prompt.encoder import Encoder, load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter.prompt.harmony import HarmonyFormat
from kvrouter.prompt.loader import Loader
from kvrouter.prompt.remote import Post, Question, RemoteTokenizer, Route, packed_answer
from kvrouter.protocols.completions import CompletionRequest
from kvrouter.protocols.prompts import Inexact
from kvrouter.protocols.request import ApiRequest
from kvrouter.vllm.rendering.messages_rules import MessagesRules

log = logging.getLogger("kvrouter.prompt")

# Up to these sizes a body is encoded on the loop: in 4 ms with tokenizers 0.23, and 1 ms with 1.0.
INLINE_BYTES = 8 << 10
COMPILED_INLINE_BYTES = 64 << 10
# What is still being rendered there after this time starts again in a thread.
INLINE_SECONDS = 0.005
THREADS = 2
MAX_QUEUED = 64
DEADLINE_SECONDS = 1.0
# When a new model appears, those that discovery has not seen for this long are dropped.
FORGET_SECONDS = 3600.0
DOUBT_SECONDS = 1800.0
# Other workers' audits of the same requests come within this time.
SAME_DOUBT_SECONDS = 60.0


T = TypeVar("T")
Hasher = Callable[[Prompt], Prompt]


class PromptReader:
    def __init__(self, load: Callable[[TokenizerSource], Encoder] = load_encoder) -> None:
        self.counts = Counter(router=0, worker=0, text=0)  # of prompts, by the source of their tokens
        self._load = load
        self._remotes: dict[str, RemoteTokenizer] = {}
        self._loaders: dict[str, Loader] = {}
        self._seen: dict[str, float] = {}
        self._without_tokenizer = Encoder()
        self._executor = ThreadPoolExecutor(THREADS, thread_name_prefix="kvrouter-prompt")
        self._queue_places = Semaphore(MAX_QUEUED)  # the executor's own queue has no bound
        self._failures: set[type[Exception]] = set()

    def prepare(self, model: str, source: TokenizerSource, post: Post | None = None) -> None:
        """Call whenever a base model is seen. It starts the load, or a retry if one is due."""
        self._seen[model] = monotonic()
        loader = self._loaders.get(model)
        if loader is None or loader.source != source:
            self._forget_others_long_gone(model)
            loader = self._loader_for(source)
            self._loaders[model] = loader
        loader.attempt_if_due()
        if post and model not in self._remotes:
            self._remotes[model] = RemoteTokenizer(model, post)
        if post and not (loader.loading or loader.renders_chats):
            self._remotes[model].probe_if_due()

    @property
    def loading(self) -> bool:
        return any(loader.loading for loader in self._loaders.values())

    def status(self) -> dict[str, str]:
        return {model: self._status_of(model) for model in self._loaders}

    def _status_of(self, model: str) -> str:
        loader = self._loaders[model]
        remote = self._remotes.get(model)
        own = loader.status()
        if remote is None or loader.loading or loader.renders_chats:
            return own
        if remote.works:
            return f"exact: {remote.route.value} (the router's own is {own})"
        if remote.route is Route.HARMONY:
            return f"{own}; {remote.route.value}"
        return own

    def asks_workers(self, model: str) -> bool:
        """For the tokens of its chats."""
        remote = self._remotes.get(model)
        return remote is not None and remote.works and not self._loaders[model].renders_chats

    def renders_harmony(self, model: str) -> bool:
        """If so, /tokenize gives other tokens for its chats than are served."""
        encoder = self.encoder(model)
        return encoder is not None and isinstance(encoder.chat_format, HarmonyFormat)

    def messages_rules(self, model: str) -> MessagesRules:
        loader = self._loaders.get(model)
        if loader and loader.encoder and loader.encoder.chat_format and not loader.doubted:
            return loader.encoder.chat_format.messages_rules
        return self._remotes[model].rules if model in self._remotes else MessagesRules()

    def encoder(self, model: str) -> Encoder | None:
        loader = self._loaders.get(model)
        if loader is None or loader.doubted:
            return None
        return loader.encoder

    def doubt(self, model: str) -> None:
        """Its workers compute other tokens than these. They still serve to tell prompts apart."""
        loader = self._loaders.get(model)
        if loader is None:
            return
        until = monotonic() + DOUBT_SECONDS
        if loader.renders_chats or model not in self._remotes:
            loader.doubted_until = until
        elif until - loader.doubted_until > SAME_DOUBT_SECONDS:
            loader.doubted_until = until
            self._remotes[model].doubted_until = until

    async def read(self, request: ApiRequest, model: str, adapter: str, block_size: int = 0) -> Prompt:
        """Never raises, whatever the body holds. A long prompt is hashed off the loop too."""
        loader = self._loaders.get(model)
        if loader and loader.encoder is None and request.needs_tokenizer:
            await loader.wait_for_first_load()
        hashed = partial(_hashed, model, adapter, block_size)
        source = "router"
        try:
            if loader and _needs_worker(loader, request) and (remote := await self._working_remote(model)):
                source = "worker"
                prompt = await self._ask_worker(remote, request, hashed)
            else:
                prompt = await self._encode(loader, request, hashed)
        except Exception as error:
            self._report(error)
            prompt = await self._as_text(request, hashed)
        prompt.adapter = adapter
        if request.path:
            self.counts[source if prompt.exact else "text"] += 1
        return prompt

    async def _encode(self, loader: Loader | None, request: ApiRequest, hashed: Hasher) -> Prompt:
        encoder = self._without_tokenizer
        if loader and loader.encoder:
            encoder = loader.encoder
        job = partial(encoder.encode, request)
        prompt = None
        if len(request.body.data) <= _inline_bytes(encoder):
            prompt = run_until(monotonic() + INLINE_SECONDS, job)
        if prompt is None:
            prompt = await self._run_in_thread(lambda: hashed(job()))
        if loader and loader.doubted and request.needs_tokenizer:
            prompt.exact = 0
        return prompt

    async def _as_text(self, request: ApiRequest, hashed: Hasher) -> Prompt:
        job = partial(self._without_tokenizer.encode, request)
        if len(request.body.data) <= INLINE_BYTES:
            return job()
        # Not on the tokenizing threads, which may be why it has come to this.
        return await asyncio.to_thread(lambda: hashed(job()))

    async def _working_remote(self, model: str) -> RemoteTokenizer | None:
        remote = self._remotes.get(model)
        if remote is None:
            return None
        await remote.wait_for_first_probe()
        return remote if remote.works else None

    async def _ask_worker(self, remote: RemoteTokenizer, request: ApiRequest, hashed: Hasher) -> Prompt:
        asked: Question = await self._run_in_thread(partial(remote.question, request))
        tokens = remote.recall(asked)
        if tokens is None:
            tokens = await self._run_in_thread(partial(packed_answer, await remote.ask(asked)))
            remote.remember(asked, tokens)
        return await self._run_in_thread(partial(hashed, asked.prompt(tokens)))

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        for remote in self._remotes.values():
            remote.close()

    def _forget_others_long_gone(self, model: str) -> None:
        now = self._seen[model]
        for name, seen in list(self._seen.items()):
            if now - seen > FORGET_SECONDS:
                del self._seen[name]
                del self._loaders[name]
                self._remotes.pop(name, None)

    def _loader_for(self, source: TokenizerSource) -> Loader:
        """Models with equal sources share one."""
        for loader in self._loaders.values():
            if loader.source == source:
                return loader
        return Loader(source, self._load)

    async def _run_in_thread(self, job: Callable[[], T]) -> T:
        """Raises Full rather than wait for a place in the queue, and TimeoutError at the deadline."""
        if not self._queue_places.acquire(blocking=False):
            raise Full
        abandoned = False
        deadline = monotonic() + DEADLINE_SECONDS

        def run() -> T | None:
            self._queue_places.release()
            if abandoned:
                return None
            return run_until(deadline, job)

        result = asyncio.get_running_loop().run_in_executor(self._executor, run)
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                # Shielded, since a cancelled job would leave the queue without giving its place back.
                value = await asyncio.shield(result)
        finally:
            abandoned = True
        if value is None:
            raise TimeoutError
        return value

    def _report(self, error: Exception) -> None:
        if isinstance(error, Inexact):
            self._without_tokenizer.log_once(str(error))
            return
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


def _needs_worker(loader: Loader, request: ApiRequest) -> bool:
    if loader.renders_chats or not (request.path and request.needs_tokenizer):
        return False
    if isinstance(request, CompletionRequest):
        return loader.encoder is None or loader.doubted
    return True


def _hashed(model: str, adapter: str, block_size: int, prompt: Prompt) -> Prompt:
    prompt.adapter = adapter
    if block_size:
        prompt.keys(model, block_size)
    return prompt
