"""Resuming a chat or a completion."""

import msgspec

from kvrouter.http import sse
from kvrouter.protocols.body import as_flag
from kvrouter.protocols.chat import ChatRequest
from kvrouter.protocols.completions import CompletionRequest
from kvrouter.protocols.prompts import Json
from kvrouter.protocols.replies import DONE, token_count
from kvrouter.protocols.request import ApiRequest
from kvrouter.protocols.resuming.broken import CARRIED, BrokenAnswer, Continuation, Rest, Splice, limit_hit
from kvrouter.protocols.resuming.seam import NotResumable

# They are neutral, but that turns off a model's own default.
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_HEAD_FIELDS = ("id", "object", "created", "model")
_REASONING_KEYS = ("reasoning", "reasoning_content")


class _Chat(Continuation, ChatRequest):
    pass


class _Completion(Continuation, CompletionRequest):
    pass


class BrokenChoices(BrokenAnswer):
    own_fields = (
        *("prompt", "add_special_tokens", "add_generation_prompt", "continue_final_message", "ignore_eos"),
        *("reasoning_effort", "max_tokens", "max_completion_tokens", "min_tokens"),
    )

    def __init__(self, request: ApiRequest, transcript: bytes) -> None:
        self.is_chat = isinstance(request, ChatRequest)
        self.head: Json = {}
        self._finish_reason: object = None
        self._has_usage = False
        super().__init__(request, transcript)
        if request.body.get("ignore_eos") and not all(self.content[1:]):
            raise NotResumable("some of its tokens show no text")

    def _read(self, payload: Json) -> None:
        if not self.head:
            self.head = {name: payload[name] for name in _HEAD_FIELDS if name in payload}
        match payload.get("choices"):
            case []:
                self._has_usage = True
                return
            case [{"delta": dict(delta)} as choice]:
                self._read_delta(delta)
            case [{"text": str(text)} as choice]:
                self.content.append(text)
            case _:
                raise NotResumable("its events cannot be read")
        self._finish_reason = choice.get("finish_reason")
        self.has_ended = bool(self._finish_reason)

    def _read_delta(self, delta: Json) -> None:
        if any(delta[key] for key in delta.keys() - {"role", "content", *_REASONING_KEYS}):
            raise NotResumable("it has begun a tool call")
        reasoning = delta.get("reasoning") or delta.get("reasoning_content")
        if reasoning:
            self._add_reasoning(str(reasoning))
        if delta.get("content") or not reasoning:
            self.content.append(str(delta.get("content") or ""))

    @property
    def needs_parsers(self) -> bool:
        return any(self.reasoning) or bool(self.request.body.get("tools"))

    def last_events(self, prompt_tokens: int, generated_tokens: int) -> tuple[bytes, int]:
        tokens = generated_tokens
        if self._finish_reason == "stop":
            tokens += 1  # a stop token counts, but shows no text
        options = self.request.body.get("stream_options")
        if self._has_usage or not (isinstance(options, dict) and as_flag(options.get("include_usage"))):
            return DONE, tokens
        usage = {**self.head, "choices": [], "usage": _usage(prompt_tokens, tokens)}
        return _frame(usage) + DONE, tokens

    def continuation(self, rest: Rest) -> ApiRequest:
        body = self.request.body
        limits = {
            "max_tokens": rest.tokens_left,
            "min_tokens": max(body.get("min_tokens", 0) - len(rest.generated), 0),
        }
        splice = _Splice(self, rest)
        if rest.on_own_route:
            data = body.edited({**limits, "max_completion_tokens": rest.tokens_left})
            return _Chat(data, splice, rest.token_ids)
        kept = {
            name: body.fields[name] for name in (*CARRIED, *_PENALTIES, "ignore_eos") if name in body.fields
        }
        return _Completion(msgspec.json.encode({**kept, "prompt": rest.token_ids, **limits}), splice)


class _Splice(Splice):
    def __init__(self, answer: BrokenChoices, rest: Rest) -> None:
        self._head = answer.head
        self._is_chat = answer.is_chat
        self._rest = rest
        self._seam = answer.seam(rest)

    def frame(self, payload: Json) -> bytes:
        return _frame(payload)

    def edit(self, payload: Json) -> list[Json]:
        if isinstance(usage := payload.get("usage"), dict):
            self._count_from_start(usage)
        for choice in payload.get("choices", ()):
            if not self._edit_choice(choice):
                return []
        return [payload | self._head]

    def _edit_choice(self, choice: Json) -> bool:
        """False if nothing is left of it."""
        if self._is_chat and "delta" not in choice:
            choice["delta"] = {"content": choice.pop("text", "")}
        delta = choice.get("delta", choice)
        is_opening = delta.pop("role", None) is not None
        keys = [key for key in (*_REASONING_KEYS, "content", "text") if delta.get(key)]
        # Some releases give the reasoning under both of its keys.
        texts = {key in _REASONING_KEYS: delta[key] for key in keys}
        new = {kind: self._seam.new_text(text, is_reasoning=kind) for kind, text in texts.items()}
        for key in keys:
            delta[key] = new[key in _REASONING_KEYS]
        if choice.get("finish_reason") or delta.get("tool_calls"):
            self._seam.end_text()
            return True
        return any(new.values()) or not (is_opening or texts)

    def _count_from_start(self, usage: Json) -> None:
        prompt_tokens = len(self._rest.prompt)
        more = token_count(usage.get("completion_tokens")) or 0
        usage |= _usage(prompt_tokens, len(self._rest.generated) + more)
        if isinstance(details := usage.get("prompt_tokens_details"), dict):
            limit_hit(details, "created_cache_tokens", prompt_tokens)
        if isinstance(details := usage.get("completion_tokens_details"), dict):
            details["reasoning_tokens"] = (details.get("reasoning_tokens") or 0) + self._rest.reasoning_tokens


def _usage(prompt_tokens: int, output_tokens: int) -> dict[str, int]:
    total = prompt_tokens + output_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens, "total_tokens": total}


def _frame(chunk: object) -> bytes:
    return sse.frame(msgspec.json.encode(chunk))
