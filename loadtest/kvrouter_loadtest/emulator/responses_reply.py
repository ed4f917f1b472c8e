"""A generation as OpenAI's response, of one message. It is never stored."""

import time
from itertools import count

import msgspec

from kvrouter.http import sse
from kvrouter_loadtest.emulator.protocol import MODEL_NAME
from kvrouter_loadtest.emulator.reply import PULL_FAILED, Reply
from kvrouter_loadtest.emulator.worker import Generation, Worker


class ResponsesReply(Reply):
    def __init__(self, worker: Worker, generation: Generation, request_id: str) -> None:
        super().__init__(worker, generation, request_id)
        self._numbers = count()
        self._place = {"item_id": f"msg_{request_id}", "output_index": 0, "content_index": 0}
        self._head = {
            "id": self._params.request_id or f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": MODEL_NAME,
            "max_output_tokens": self._params.max_output_tokens,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }

    def _whole_body(self) -> dict[str, object]:
        ending: dict[str, object] = {"status": "completed", "incomplete_details": None}
        if self._reached_limit(0):
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {**self._head, **ending, "output": [self._done_item()], "usage": self._usage()}

    def _before_prefill(self) -> bytes:
        response = {**self._head, "status": "in_progress", "output": [], "usage": None}
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def _opening(self) -> bytes:
        if self._generation.failed:
            return b""
        item = self._event("output_item.added", output_index=0, item=self._item("in_progress", []))
        return item + self._event("content_part.added", part=_part(""), **self._place)

    def _step_event(self, index: int, start: int, end: int) -> bytes:
        text = self._text(0, start, end)
        if not text:
            return b""
        return self._event("output_text.delta", delta=text, logprobs=[], **self._place)

    def _closing(self) -> bytes:
        text = self._text(0, 0, self._sent[0])
        events = [
            self._event("output_text.done", text=text, logprobs=[], **self._place),
            self._event("content_part.done", part=_part(text), **self._place),
            self._event("output_item.done", output_index=0, item=self._done_item()),
            self._event("completed", response=self._whole_body()),  # as in vLLM, also at the limit
        ]
        return b"".join(events)

    def _failure(self) -> bytes:
        response = {**self._head, "status": "failed", "output": [], **PULL_FAILED.body}
        return self._event("failed", response=response)

    def _event(self, name: str, **fields: object) -> bytes:
        kind = f"response.{name}"
        event = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return sse.frame(msgspec.json.encode(event), kind)

    def _item(self, status: str, content: list[object]) -> dict[str, object]:
        head = {"id": self._place["item_id"], "type": "message", "role": "assistant"}
        return {**head, "status": status, "content": content}

    def _done_item(self) -> dict[str, object]:
        return self._item("completed", [_part(self._text(0, 0, self._sent[0]))])

    def _usage(self) -> dict[str, object]:
        prompt_tokens, cached, written = self._prompt_counts()
        return {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
            "output_tokens": self._sent[0],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt_tokens + self._sent[0],
        }


def _part(text: str) -> dict[str, object]:
    return {"type": "output_text", "text": text, "annotations": []}
