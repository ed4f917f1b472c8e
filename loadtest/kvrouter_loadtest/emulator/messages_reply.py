"""A generation as Anthropic's message, of one text block."""

import msgspec

from kvrouter.http import sse
from kvrouter_loadtest.emulator.protocol import MODEL_NAME, ApiError
from kvrouter_loadtest.emulator.reply import PULL_FAILED, Reply


def _event(kind: str, **fields: object) -> bytes:
    return sse.frame(msgspec.json.encode({"type": kind, **fields}), kind)


class MessagesReply(Reply):
    @classmethod
    def error_body(cls, error: ApiError) -> object:
        detail = error.body["error"]
        return {"type": "error", "error": {"type": detail["type"], "message": detail["message"]}}

    def _whole_body(self) -> dict[str, object]:
        content = [{"type": "text", "text": self._text(0, 0, self._sent[0])}]
        return {**self._message(), "content": content, **self._stop()}

    def _opening(self) -> bytes:
        if self._generation.failed:
            return b""
        block = _event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        return _event("message_start", message=self._message()) + block

    def _step_event(self, index: int, start: int, end: int) -> bytes:
        text = self._text(0, start, end)
        if not text:
            return b""
        return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def _closing(self) -> bytes:
        ending = _event("message_delta", delta=self._stop(), usage=self._usage())
        return _event("content_block_stop", index=0) + ending + _event("message_stop")

    def _failure(self) -> bytes:
        return sse.frame(msgspec.json.encode(self.error_body(PULL_FAILED)), "error")

    def _message(self) -> dict[str, object]:
        head = {
            "id": f"chatcmpl-{self._request_id}",
            "type": "message",
            "role": "assistant",
            "model": MODEL_NAME,
        }
        return {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _stop(self) -> dict[str, object]:
        stop = self._generation.stopped_by.get(0)
        return {"stop_reason": "stop_sequence" if stop else "max_tokens", "stop_sequence": stop}

    def _usage(self) -> dict[str, int]:
        prompt_tokens, cached, written = self._prompt_counts()
        return {
            "input_tokens": prompt_tokens - cached - written,
            "output_tokens": self._sent[0],
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": cached,
        }
