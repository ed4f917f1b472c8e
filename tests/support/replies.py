"""Replies in each API's form, as vLLM 0.32 writes them. tests/real_vllm checks the same things on vLLM."""

import json

from tests.support.scripted import DONE

FINGERPRINT = {"system_fingerprint": "vllm-0.32"}


def frame(content, name=None):
    data = b"data: %b\n\n" % json.dumps(content, separators=(",", ":"), ensure_ascii=False).encode()
    return b"event: %b\n%b" % (name.encode(), data) if name else data


def named(kind, **fields):
    return frame({"type": kind, **fields}, kind)


class Chat:
    """`stream` gives the frames of an answer with these pieces of text. `whole` gives it unstreamed."""

    path = "/v1/chat/completions"
    error_event = b'data: {"error":{'

    def request(self, **fields):
        return {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 999, **fields}

    def choice(self, text):
        return {"delta": {"content": text}}

    def chunk(self, choice, finish_reason=None, **more):
        choices = [
            {"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason, "token_ids": None}
        ]
        return frame({"id": "a", "object": "chunk", "created": 1, "model": "m", "choices": choices, **more})

    def opening(self):
        return [self.chunk({"delta": {"role": "assistant", "content": ""}})]

    def stream(self, request, pieces, tokens):
        *first, last = pieces or [""]
        reason = "stop" if tokens else "abort"
        frames = self.opening() + [self.chunk(self.choice(piece)) for piece in first]
        if not (request.get("stream_options") or {}).get("include_usage"):
            return [*frames, self.chunk(self.choice(last), reason, **FINGERPRINT), DONE]
        usage = frame({"id": "a", "choices": [], "usage": {"completion_tokens": tokens}, **FINGERPRINT})
        return [*frames, self.chunk(self.choice(last), reason), usage, DONE]

    def whole(self, request, written, tokens):
        """`written` is a JSON value of the model's making."""
        choice = {"message": {"content": json.dumps(written)}, "finish_reason": "stop" if tokens else "abort"}
        return {"choices": [choice], "usage": {"completion_tokens": tokens}}


class Completions(Chat):
    path = "/v1/completions"

    def request(self, **fields):
        return {"model": "m", "prompt": "Once upon a time", "max_tokens": 999, **fields}

    def choice(self, text):
        return {"text": text}

    def opening(self):
        return []


class Messages(Chat):
    path = "/v1/messages"
    error_event = b'event: error\ndata: {"type":"error","error":{"type":"api_error"'

    def stream(self, request, pieces, tokens):
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
        reason = "end_turn" if tokens else None
        return [
            named("message_start", message={"id": "a", "content": [], "usage": {"output_tokens": 0}}),
            named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
            *(named("content_block_delta", index=0, delta=delta) for delta in deltas),
            named("content_block_stop", index=0),
            named("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": tokens}),
            named("message_stop"),
        ]

    def whole(self, request, written, tokens):
        content = [{"type": "tool_use", "id": "c", "name": "f", "input": written}]
        ending = {"stop_reason": "tool_use"} if tokens else {}
        return {
            "id": "a",
            "type": "message",
            "usage": {"output_tokens": tokens},
            "content": content,
            **ending,
        }


class Responses(Chat):
    path = "/v1/responses"
    error_event = b'event: error\ndata: {"type":"error","code":"server_error"'

    def request(self, **fields):
        return {"model": "m", "input": "hi", **fields}

    def stream(self, request, pieces, tokens):
        begun = {"status": "in_progress", "metadata": request.get("metadata"), "usage": None}
        return [
            named("response.created", response=begun),
            named("response.in_progress", response=begun),
            *([named("response.output_item.added", item={"type": "message"})] if pieces else []),
            *(named("response.output_text.delta", delta=piece) for piece in pieces),
            named("response.completed", response=self.whole(request, "".join(pieces), tokens)),
        ]

    def whole(self, request, written, tokens):
        output = [{"type": "function_call", "arguments": json.dumps(written)}]
        usage = {"output_tokens": tokens}
        return {"output": output, "status": "completed", "usage": usage, "metadata": request.get("metadata")}


class Cohere(Chat):
    path = "/cohere/v2/chat"
    error_event = b'data: {"type":"message-end","delta":{"error":'

    def stream(self, request, pieces, tokens):
        deltas = [{"message": {"content": {"text": piece}}} for piece in pieces]
        return [
            frame({"type": "message-start", "id": "a"}),
            *(frame({"type": "content-delta", "delta": delta}) for delta in deltas),
            frame({"type": "message-end", "delta": self.ending(tokens)}),
            DONE,
        ]

    def ending(self, tokens):
        return {"finish_reason": "COMPLETE", "usage": {"tokens": {"output_tokens": float(tokens)}}}

    def whole(self, request, written, tokens):
        return {"message": {"content": [{"text": json.dumps(written)}]}, **self.ending(tokens)}


APIS = {kind.__name__: kind() for kind in (Chat, Completions, Messages, Responses, Cohere)}
