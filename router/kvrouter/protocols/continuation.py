"""Continues a stream whose worker failed: as a completion of the prompt's and the answer's token ids."""

import re
from typing import Any

import msgspec
from msgspec import structs

from kvrouter.http import sse
from kvrouter.protocols.body import REMOVE, Body, as_flag
from kvrouter.protocols.chat import ChatRequest
from kvrouter.protocols.choices import ChoicesReader
from kvrouter.protocols.completions import CompletionRequest
from kvrouter.protocols.events import Delta, Event, Usage
from kvrouter.protocols.pooling import TokenizeRequest
from kvrouter.protocols.replies import DONE, StreamReader, parse, token_count
from kvrouter.protocols.request import ApiRequest

TOKENIZE = "/tokenize"
DEFAULT_COMPLETION_TOKENS = 16
# These mean the same for the rest of an answer as for all of it.
_CARRIED = (
    *("model", "stream", "stream_options", "user", "cache_salt", "priority", "session_id"),
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids", "stop_token_ids"),
    *("ignore_eos", "skip_special_tokens", "spaces_between_special_tokens"),
)
# These shape only the prompt, are worked out afresh, or do nothing.
_SPENT = (
    *("messages", "prompt", "add_special_tokens", "add_generation_prompt", "continue_final_message"),
    *("chat_template_kwargs", "reasoning_effort", "max_tokens", "max_completion_tokens", "min_tokens"),
    *("metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier", "parallel_tool_calls"),
    "request_id",
)
# Carried only if they are neutral, which turns off a model's own default.
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# Any other field must be unset, or have a value that does nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty", "length_penalty"), (1,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "top_logprobs"), (0,)),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "include_reasoning": (True,),
}
_HEAD_FIELDS = ("id", "object", "created", "model")
_STATED_LIMIT = re.compile(rb"min_tokens must be less than or equal to max_tokens=(\d{1,9})")
_OBJECT = msgspec.json.Decoder(dict[str, Any])


class NotResumable(Exception):
    """The message is a fixed phrase, safe to log and to show."""


def can_be_continued(request: ApiRequest) -> bool:
    return isinstance(request, ChatRequest | CompletionRequest)


class BrokenAnswer:
    """A request, and the part of its answer that the client has been sent."""

    def __init__(self, request: ApiRequest, transcript: bytes) -> None:
        """Raises NotResumable."""
        self.request = request
        self.is_chat = isinstance(request, ChatRequest)
        self.head: dict[str, Any] = {}
        self.pieces: list[str] = []  # the text of each event
        self.finish_reason: object = None
        self._has_usage = False
        _check_fields(request.body)
        for frame in sse.Framer().feed(transcript):
            if chunk := _payload(frame):
                self._read(chunk)
        if request.body.get("ignore_eos") and not all(self.pieces[1:]):
            raise NotResumable("some of its tokens show no text")

    def _read(self, chunk: dict[str, Any]) -> None:
        if not self.head:
            self.head = {name: chunk[name] for name in _HEAD_FIELDS if name in chunk}
        match chunk.get("choices"):
            case []:
                self._has_usage = True
                return
            case [{"delta": dict(delta)} as choice] if _is_plain_text(delta):
                self.pieces.append(str(delta.get("content") or ""))
            case [{"text": str(text)} as choice]:
                self.pieces.append(text)
            case _:
                raise NotResumable("it has more than plain text")
        self.finish_reason = choice.get("finish_reason")

    @property
    def unshown_tokens(self) -> int:
        """A stop token counts, but shows no text."""
        return 1 if self.finish_reason == "stop" else 0

    def last_events(self, prompt_tokens: int, output_tokens: int) -> bytes:
        """For an answer that had its finish reason."""
        options = self.request.body.get("stream_options")
        if self._has_usage or not (isinstance(options, dict) and as_flag(options.get("include_usage"))):
            return DONE
        return _frame({**self.head, "choices": [], "usage": _usage(prompt_tokens, output_tokens)}) + DONE

    def tokenize_request(self) -> ApiRequest:
        body = self.request.body
        prompt = body.get("prompt")
        if isinstance(prompt, list) and prompt:
            body = Body(body.edited({"prompt": prompt[0]}))
        return TokenizeRequest(body)

    def read_tokenized(self, reply: bytes) -> tuple[object, int]:
        """The worker's tokens for the prompt, and its context length."""
        answer = parse(_OBJECT, reply) or {}
        return answer.get("tokens"), token_count(answer.get("max_model_len")) or 0

    def limit_request(self, context_left: int) -> ApiRequest:
        """vLLM refuses a minimum above the limit before it generates, and its message names that limit.

        Nothing else tells of a cap in the worker's generation config.
        """
        changes = {
            "min_tokens": self._asked_limit(context_left) + 1,
            "stream": False,
            "stream_options": REMOVE,
        }
        return type(self.request)(Body(self.request.body.edited(changes)))

    def read_limit(self, reply: bytes) -> int | None:
        if stated := _STATED_LIMIT.search(reply):
            return int(stated[1])
        # A server that answers instead shows the limit by where it stops.
        match parse(_OBJECT, reply):
            case {"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": int(tokens)}}:
                return min(tokens, self.request.max_tokens or tokens)
        return None

    def usual_limit(self, context_left: int, model_limit: int | None) -> int:
        """For a worker that does not state it. `model_limit` is from the model's own generation config.

        Raises NotResumable.
        """
        asked = self._asked_limit(context_left)
        if model_limit is None or model_limit >= asked:
            return asked
        if self.is_chat and self.request.max_tokens is None:
            return model_limit
        raise NotResumable("its limit is not known")  # the model's may be a cap, or only a default

    def _asked_limit(self, context_left: int) -> int:
        if self.request.max_tokens is not None:
            return self.request.max_tokens
        return context_left if self.is_chat else DEFAULT_COMPLETION_TOKENS

    def continuation(self, prompt: list[int], generated: list[int], limit: int) -> CompletionRequest:
        """Raises NotResumable."""
        if limit <= len(generated):
            raise NotResumable("its tokens cannot be counted")
        body = self.request.body
        fields: dict[str, object] = {
            name: body.fields[name] for name in (*_CARRIED, *_PENALTIES) if name in body.fields
        }
        fields["prompt"] = prompt + generated
        fields["max_tokens"] = limit - len(generated)
        fields["min_tokens"] = max(body.get("min_tokens", 0) - len(generated), 0)
        splice = _Splice(self, len(prompt), len(generated))
        return _Continuation(Body(msgspec.json.encode(fields)), splice)


class _Splice:
    """Makes a continuation's events read as the rest of the answer that the client began to get."""

    def __init__(self, answer: BrokenAnswer, prompt_tokens: int, generated: int) -> None:
        self._head = answer.head
        self._is_chat = answer.is_chat
        self._prompt_tokens = prompt_tokens
        self._generated = generated

    def edit(self, event: Event) -> Event:
        chunk = _payload(event.data) if isinstance(event, Delta | Usage) else None
        if chunk is None:
            return event
        for choice in chunk.get("choices", ()):
            if self._is_chat:
                choice["delta"] = {"content": choice.pop("text", "")}
        if isinstance(usage := chunk.get("usage"), dict):
            self._count_from_start(usage)
        return structs.replace(event, data=_frame(chunk | self._head))

    def _count_from_start(self, usage: dict[str, Any]) -> None:
        more = token_count(usage.get("completion_tokens")) or 0
        usage |= _usage(self._prompt_tokens, self._generated + more)
        details = usage.get("prompt_tokens_details")
        if isinstance(details, dict) and token_count(details.get("cached_tokens")):
            details["cached_tokens"] = min(details["cached_tokens"], self._prompt_tokens)


class _Continuation(CompletionRequest):
    def __init__(self, body: Body, splice: _Splice) -> None:
        super().__init__(body)
        self._splice = splice

    def stream_reader(self, cached_tokens: int | None = None) -> StreamReader:
        return _SplicedReader(self._splice, cached_tokens, usage_is_ours=self._lacks_usage())


class _SplicedReader(ChoicesReader):
    def __init__(self, splice: _Splice, cached_tokens: int | None, *, usage_is_ours: bool) -> None:
        super().__init__(cached_tokens, usage_is_ours=usage_is_ours)
        self._splice = splice

    def feed(self, chunk: bytes) -> list[Event]:
        return [self._splice.edit(event) for event in super().feed(chunk)]

    def end(self) -> list[Event]:
        return [self._splice.edit(event) for event in super().end()]


def _check_fields(body: Body) -> None:
    for name in body.fields.keys() - {*_CARRIED, *_SPENT}:
        if not _does_nothing(name, body.get(name)):
            raise NotResumable("it has a field that a continuation could not honour, such as tools or a seed")


def _does_nothing(name: str, value: object) -> bool:
    if value is None:
        return True
    if name in _NEUTRAL:
        return value in _NEUTRAL[name]
    return value is False or value in ("", [], {})


def _is_plain_text(delta: dict[str, Any]) -> bool:
    return not any(delta[key] for key in delta.keys() - {"role", "content"})


def _usage(prompt_tokens: int, output_tokens: int) -> dict[str, int]:
    total = prompt_tokens + output_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens, "total_tokens": total}


def _payload(frame: bytes) -> dict[str, Any] | None:
    _, data = sse.fields(frame)
    return parse(_OBJECT, data or b"")


def _frame(chunk: object) -> bytes:
    return sse.frame(msgspec.json.encode(chunk))
