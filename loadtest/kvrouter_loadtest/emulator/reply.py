"""A generation as an HTTP response, whole or streamed. A subclass writes one API's JSON."""

import asyncio
from array import array
from contextlib import suppress

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kvrouter_loadtest.emulator.protocol import ApiError
from kvrouter_loadtest.emulator.worker import Generation, Worker
from kvrouter_loadtest.workloads.vocabulary import WORDS

PULL_FAILED = ApiError(500, "KV cache load failed")
_WORDS = {id_: f" {word}" for id_, word in WORDS.items()}


class Reply(Response):
    """Aborts the generation as soon as the client leaves, streamed or not."""

    def __init__(self, worker: Worker, generation: Generation, request_id: str) -> None:
        self._worker = worker
        self._generation = generation
        self._request_id = request_id
        self._params = generation.params
        self._tokens = [array("I", sequence.tokens) for sequence in generation.sequences]
        self._sent = [0] * len(generation.sequences)

    @classmethod
    def error_body(cls, error: ApiError) -> object:
        return error.body

    def _whole_body(self) -> dict[str, object]:
        raise NotImplementedError

    def _before_prefill(self) -> bytes:
        return b""

    def _opening(self) -> bytes:
        """It goes out with the first output, even a failed one."""
        raise NotImplementedError

    def _step_event(self, index: int, start: int, end: int) -> bytes:
        raise NotImplementedError

    def _closing(self) -> bytes:
        raise NotImplementedError

    def _failure(self) -> bytes:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def abort_on_disconnect() -> None:
            await receive()
            self._worker.end(self._generation)

        watcher = asyncio.create_task(abort_on_disconnect())
        try:
            with suppress(OSError):
                if self._params.stream:
                    await self._stream(send)
                else:
                    await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._worker.end(self._generation)

    async def _whole(self) -> Response:
        generation = self._generation
        while not generation.finished:
            await self._wait()
        if generation.failed:
            return JSONResponse(self.error_body(PULL_FAILED), PULL_FAILED.status)
        self._sent = [len(sequence.token_times) for sequence in generation.sequences]
        return JSONResponse({**self._whole_body(), "kv_transfer_params": self._worker.handle(generation)})

    async def _stream(self, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if first := self._before_prefill():
            await send({"type": "http.response.body", "body": first, "more_body": True})
        generation = self._generation
        await self._wait()
        body = self._opening() + self._new_events()
        while not (generation.finished or generation.failed):
            await send({"type": "http.response.body", "body": body, "more_body": True})
            await self._wait()
            body = self._new_events()
        body += self._failure() if generation.failed else self._closing()
        await send({"type": "http.response.body", "body": body})

    def _new_events(self) -> bytes:
        """One event for each step that has run since the last."""
        events = []
        for index, sequence in enumerate(self._generation.sequences):
            generated = self._worker.engine.generated(sequence)
            while self._sent[index] < generated:
                start = self._sent[index]
                self._sent[index] = sequence.step_end(start)
                events.append(self._step_event(index, start, self._sent[index]))
        return b"".join(events)

    async def _wait(self) -> None:
        if not self._generation.finished:
            await self._generation.progress.wait()
            self._generation.progress.clear()

    def _ids(self, index: int, start: int, end: int) -> "array[int]":
        prompt_length = self._generation.sequences[index].prompt_length
        return self._tokens[index][prompt_length + start : prompt_length + end]

    def _words(self, index: int, start: int, end: int) -> str:
        return "".join([_WORDS[id_] for id_ in self._ids(index, start, end)])

    def _text(self, index: int, start: int, end: int) -> str:
        """What those tokens of a sequence let the client see."""
        if not self._params.stops:
            return self._words(index, start, end)
        return self._shown(index, end)[len(self._shown(index, start)) :]

    def _shown(self, index: int, tokens: int) -> str:
        """Like vLLM, it holds back as many characters as could begin a stop string."""
        text = self._words(index, 0, tokens)
        if tokens < self._generation.sequences[index].output_length:
            held = max(map(len, self._params.stops)) - 1
            return text[: max(len(text) - held, 0)]
        stop = self._generation.stopped_by.get(index)
        return text.partition(stop)[0] if stop else text

    def _reached_limit(self, index: int) -> bool:
        """Otherwise it came to a stop."""
        has_limit = self._params.output_limit or not self._generation.chat
        return bool(has_limit) and index not in self._generation.stopped_by

    def _prompt_counts(self) -> tuple[int, int, int]:
        """Its tokens, those that were cached, and those that it has added to the cache."""
        prompts = self._generation.sequences[:: self._params.n or 1]
        prompt_tokens = sum(sequence.prompt_length for sequence in prompts)
        cached = sum(sequence.cached_tokens or 0 for sequence in prompts)
        if (transfer := self._params.kv_transfer_params) and transfer.do_remote_prefill:
            # Unless it is told the prefiller's real hit, a decoder counts what it pulled as cached.
            real = transfer.remote_prefill_cached_tokens
            cached = prompt_tokens if real is None else real
        in_blocks = prompt_tokens - prompt_tokens % self._worker.engine.config.block_size
        return prompt_tokens, cached, max(in_blocks - cached, 0)
