"""A generation as a chat or a completion."""

import time

import msgspec

from kvrouter_loadtest.emulator.protocol import MODEL_NAME, SYSTEM_FINGERPRINT, StreamOptions
from kvrouter_loadtest.emulator.reply import PULL_FAILED, Reply
from kvrouter_loadtest.emulator.worker import Generation, Worker

_DONE = b"data: [DONE]\n\n"


def _event(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


class ChoicesReply(Reply):
    def __init__(self, worker: Worker, generation: Generation, request_id: str) -> None:
        super().__init__(worker, generation, request_id)
        self._options = self._params.stream_options or StreamOptions()
        # For each choice. Its events differ only in their words, until the last.
        self._around_words: dict[int, list[bytes]] = {}
        self._events_vary = bool(
            self._options.continuous_usage_stats or self._params.return_token_ids or self._params.stops
        )
        prefix = "cmpl"
        kind = "text_completion"
        if generation.chat:
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if self._params.stream else "chat.completion"
        self._head = {
            "id": f"{prefix}-{request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": MODEL_NAME,
        }

    def _whole_body(self) -> dict[str, object]:
        return {
            **self._head,
            "choices": [self._choice(index, 0, end) for index, end in enumerate(self._sent)],
            "system_fingerprint": SYSTEM_FINGERPRINT,
            "usage": self._usage(),
            **self._chat_prompt_ids(),
        }

    def _opening(self) -> bytes:
        if not self._generation.chat:
            return b""
        return b"".join(map(self._role_event, range(len(self._sent))))

    def _role_event(self, index: int) -> bytes:
        role = {"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return _event({**self._head, "choices": [role], **self._chat_prompt_ids()})

    def _step_event(self, index: int, start: int, end: int) -> bytes:
        words = self._words(index, start, end).encode()
        is_last = end == self._generation.sequences[index].output_length
        ordinary = not (is_last or self._events_vary)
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

    def _closing(self) -> bytes:
        if not self._options.include_usage:
            return _DONE
        last = {"choices": [], "system_fingerprint": SYSTEM_FINGERPRINT, "usage": self._usage()}
        return _event({**self._head, **last}) + _DONE

    def _failure(self) -> bytes:
        return _event(PULL_FAILED.body) + _DONE

    def _choice(self, index: int, start: int, end: int) -> dict[str, object]:
        sequence = self._generation.sequences[index]
        chat = self._generation.chat
        text = self._text(index, start, end)
        finish_reason = None
        if end == sequence.output_length:
            finish_reason = "length" if self._reached_limit(index) else "stop"
        choice: dict[str, object] = {"index": index}
        if not chat:
            choice["text"] = text
        elif self._params.stream:
            choice["delta"] = {"content": text}
        else:
            choice["message"] = {"role": "assistant", "content": text}
        choice |= {"logprobs": None, "finish_reason": finish_reason}
        if self._params.return_token_ids:
            choice["token_ids"] = self._ids(index, start, end).tolist()
            if not chat and start == 0:
                choice["prompt_token_ids"] = self._tokens[index][: sequence.prompt_length].tolist()
        return choice

    def _chat_prompt_ids(self) -> dict[str, object]:
        if not (self._generation.chat and self._params.return_token_ids):
            return {}
        return {"prompt_token_ids": self._tokens[0][: self._generation.sequences[0].prompt_length].tolist()}

    def _usage(self) -> dict[str, object]:
        prompt_tokens, cached, _ = self._prompt_counts()
        completion_tokens = sum(self._sent)
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens": completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
