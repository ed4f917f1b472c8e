"""A generation as an OpenAI response, whole or streamed."""

import asyncio
import time
from array import array
from contextlib import suppress
from uuid import uuid4

import msgspec
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kvrouter_loadtest.emulator.protocol import MODEL_NAME, SYSTEM_FINGERPRINT, ApiError, StreamOptions
from kvrouter_loadtest.emulator.worker import Generation, Worker
from kvrouter_loadtest.workloads.vocabulary import WORDS

_PULL_FAILED = ApiError(500, "KV cache load failed")
_WORDS = {id_: b" " + word.encode() for id_, word in WORDS.items()}


def _event(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


class Reply(Response):
    """Aborts the generation as soon as the client leaves, streamed or not."""

    def __init__(self, worker: Worker, generation: Generation, request_id: str | None) -> None:
        self._worker = worker
        self._generation = generation
        self._params = generation.params
        self._options = self._params.stream_options or StreamOptions()
        self._tokens = [array("I", sequence.tokens) for sequence in generation.sequences]
        self._sent = [0] * len(generation.sequences)
        # For each choice. Its events differ only in their words, until the last.
        self._around_words: dict[int, list[bytes]] = {}
        prefix = "cmpl"
        kind = "text_completion"
        if generation.chat:
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if self._params.stream else "chat.completion"
        self._head = {
            "id": f"{prefix}-{request_id or uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": MODEL_NAME,
        }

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
            return JSONResponse(_PULL_FAILED.body, _PULL_FAILED.status)
        self._sent = [len(sequence.token_times) for sequence in generation.sequences]
        body = {
            **self._head,
            "choices": [self._choice(index, 0, end) for index, end in enumerate(self._sent)],
            "system_fingerprint": SYSTEM_FINGERPRINT,
            "usage": self._usage(),
            "kv_transfer_params": self._worker.handle(generation),
        }
        return JSONResponse({**body, **self._chat_prompt_ids()})

    async def _stream(self, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        generation = self._generation
        # The role goes out with the first output, even a failed one.
        body = b""
        if generation.chat:
            body = b"".join(map(self._role_event, range(len(self._sent))))
        while not generation.finished:
            await self._wait()
            body += self._new_events()
            if generation.failed:
                break
            await send({"type": "http.response.body", "body": body, "more_body": True})
            body = b""
        body += self._new_events()
        if generation.failed:
            body += _event(_PULL_FAILED.body)
        elif self._options.include_usage:
            last = {"choices": [], "system_fingerprint": SYSTEM_FINGERPRINT, "usage": self._usage()}
            body += _event({**self._head, **last})
        await send({"type": "http.response.body", "body": body + b"data: [DONE]\n\n"})

    def _role_event(self, index: int) -> bytes:
        role = {"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return _event({**self._head, "choices": [role], **self._chat_prompt_ids()})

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

    def _step_event(self, index: int, start: int, end: int) -> bytes:
        sequence = self._generation.sequences[index]
        ids = self._tokens[index][sequence.prompt_length + start : sequence.prompt_length + end]
        words = b"".join([_WORDS[id_] for id_ in ids])
        is_last = end == sequence.output_length
        ordinary = not (is_last or self._options.continuous_usage_stats or self._params.return_token_ids)
        if ordinary and index in self._around_words:
            return words.join(self._around_words[index])
        chunk = {**self._head, "choices": [self._choice(index, start, end)]}
        if is_last and not self._options.include_usage:
            chunk["system_fingerprint"] = SYSTEM_FINGERPRINT
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        event = _event(chunk)
        if ordinary:
            self._around_words[index] = event.rsplit(words, 1)
        return event

    async def _wait(self) -> None:
        if not self._generation.finished:
            await self._generation.progress.wait()
            self._generation.progress.clear()

    def _choice(self, index: int, start: int, end: int) -> dict[str, object]:
        sequence = self._generation.sequences[index]
        chat = self._generation.chat
        prompt_length = sequence.prompt_length
        ids = self._tokens[index][prompt_length + start : prompt_length + end].tolist()
        text = "".join([f" {WORDS[id_]}" for id_ in ids])
        finish_reason = None
        if end == sequence.output_length:
            finish_reason = "stop" if chat and not self._params.output_limit else "length"
        choice: dict[str, object] = {"index": index}
        if not chat:
            choice["text"] = text
        elif self._params.stream:
            choice["delta"] = {"content": text}
        else:
            choice["message"] = {"role": "assistant", "content": text}
        choice |= {"logprobs": None, "finish_reason": finish_reason}
        if self._params.return_token_ids:
            choice["token_ids"] = ids
            if not chat and start == 0:
                choice["prompt_token_ids"] = self._tokens[index][:prompt_length].tolist()
        return choice

    def _chat_prompt_ids(self) -> dict[str, object]:
        if not (self._generation.chat and self._params.return_token_ids):
            return {}
        return {"prompt_token_ids": self._tokens[0][: self._generation.sequences[0].prompt_length].tolist()}

    def _usage(self) -> dict[str, object]:
        prompts = self._generation.sequences[:: self._params.n or 1]
        prompt_tokens = sum(sequence.prompt_length for sequence in prompts)
        completion_tokens = sum(self._sent)
        cached = sum(sequence.cached_tokens or 0 for sequence in prompts)
        if (transfer := self._params.kv_transfer_params) and transfer.do_remote_prefill:
            # Unless it is told the prefiller's real hit, a decoder counts what it pulled as cached.
            real = transfer.remote_prefill_cached_tokens
            cached = prompt_tokens if real is None else real
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens": completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
