"""Continues a stream whose worker failed: as a completion of the prompt's and the answer's token ids."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvrouter.blocks import Prompt, pack
from kvrouter.dispatch import sse
from kvrouter.dispatch.call import Call
from kvrouter.dispatch.failures import NotResumable
from kvrouter.fleet.registry import Registry
from kvrouter.prompt.encoder import COMPLETIONS
from kvrouter.prompt.reader import PromptReader
from kvrouter.protocols.body import Body
from kvrouter.scheduling.contract import SLO
from kvrouter.scheduling.queue import QueuedRequest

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


@dataclass
class Answer:
    """What a client has been sent."""

    head: dict[str, Any] = field(default_factory=dict)
    pieces: list[str] = field(default_factory=list)
    finish_reason: object = None
    has_usage: bool = False


def read_answer(transcript: bytes) -> Answer:
    """Raises NotResumable."""
    answer = Answer()
    for event in sse.events(transcript):
        if (content := sse.payload(event)) is None:
            continue
        answer.head = answer.head or {
            k: content[k] for k in ("id", "object", "created", "model") if k in content
        }
        match content.get("choices"):
            case []:
                answer.has_usage = True
            case [{"delta": dict(delta)} as choice] if not any(
                delta[k] for k in delta.keys() - {"role", "content"}
            ):
                answer.pieces.append(str(delta.get("content") or ""))
                answer.finish_reason = choice.get("finish_reason")
            case [{"text": str(text)} as choice]:
                answer.pieces.append(text)
                answer.finish_reason = choice.get("finish_reason")
            case _:
                raise NotResumable("it has more than plain text")
    return answer


class Splice:
    """Makes a continuation's events read as the rest of the answer that the client began to get."""

    def __init__(self, head: dict[str, Any], chat: bool, prompt_tokens: int, generated: int) -> None:
        self._head, self._chat, self._prompt_tokens, self._generated = head, chat, prompt_tokens, generated

    def __call__(self, events: bytes) -> bytes:
        return b"".join(map(self._edit, sse.events(events)))

    def usage(self, more: int) -> dict[str, int]:
        prompt, generated = self._prompt_tokens, self._generated + more
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    def _edit(self, event: bytes) -> bytes:
        content = sse.payload(event)
        if content is None or not isinstance(choices := content.get("choices"), list):
            return event
        for choice in choices:
            if self._chat and isinstance(choice, dict):
                choice["delta"] = {"content": choice.pop("text", "")}
        if isinstance(usage := content.get("usage"), dict) and type(usage.get("completion_tokens")) is int:
            usage |= self.usage(usage["completion_tokens"])
            details = usage.get("prompt_tokens_details")
            if isinstance(details, dict) and type(details.get("cached_tokens")) is int:
                details["cached_tokens"] = min(details["cached_tokens"], self._prompt_tokens)
        return sse.encode(content | self._head)


class Resumer:
    def __init__(self, prompts: PromptReader, registry: Registry) -> None:
        self._prompts, self._registry = prompts, registry

    async def rest_of(
        self,
        call: Call,
        transcript: bytes | None,
        fetch: Callable[[bytes, bytes], Awaitable[Body]],
        now: float,
    ) -> Call | bytes:
        """The call that continues it, or the last events of one that had ended. Raises NotResumable.

        `fetch` posts a body to a route of any worker that is left.
        """
        body, queued, prompt = call.body, call.queued, call.queued.prompt
        if not (body and call.ends_with_done):
            raise NotResumable("only chat and completions can")
        if transcript is None:
            raise NotResumable("it is too long")
        if transcript.rstrip().endswith(b"[DONE]"):
            return b""
        _check_fields(body)
        answer = await asyncio.to_thread(read_answer, transcript)
        if body.get("ignore_eos") and not all(answer.pieces[1:]):
            raise NotResumable("some of its tokens show no text")
        model = self._registry.models.get(queued.model, self._registry.any_model)
        tokenizer = self._prompts.tokenizer(model.base)
        if not (tokenizer and queued.plain and prompt.exact == prompt.length):
            raise NotResumable("its tokens are not known")
        generated = await asyncio.to_thread(tokenizer.encode_pieces, answer.pieces)
        chat = not call.target.startswith(COMPLETIONS.encode())
        splice = Splice(answer.head, chat, prompt.length, len(generated))
        if answer.finish_reason:
            options = body.get("stream_options")
            owed = isinstance(options, dict) and options.get("include_usage") and not answer.has_usage
            usage = splice.usage(answer.finish_reason == "stop")  # the stop token counts, but shows no text
            return (sse.encode({**answer.head, "choices": [], "usage": usage}) if owed else b"") + sse.DONE
        ids, limit = prompt.token_ids(prompt.length), queued.max_tokens
        if chat or b'"' in bytes(body.fields["prompt"]):
            # A wrong template only costs cache hits elsewhere. Here it would change the answer.
            seen = await fetch(b"/tokenize", _tokenize_body(body))
            if seen.get("tokens") != ids:
                raise NotResumable("the worker does not confirm its tokens")
            limit = limit or (seen.get("max_model_len", 0) - len(ids) if chat else None)
        left = (DEFAULT_COMPLETION_TOKENS if limit is None else limit) - len(generated)
        if left < 1:
            raise NotResumable("its tokens cannot be counted")
        fields = {name: body.fields[name] for name in (*_CARRIED, *_PENALTIES) if name in body.fields}
        least = max(body.get("min_tokens", 0) - len(generated), 0)
        data = msgspec.json.encode(
            {**fields, "prompt": ids + generated, "max_tokens": left, "min_tokens": least}
        )
        longer = Prompt(
            prompt.tokens + pack(generated), len(ids) + len(generated), prompt.adapter, prompt.salt
        )
        # Its client is in mid-answer. With no targets, it is neither held nor refused.
        rest = QueuedRequest(
            queued.model, longer, now, SLO(), left, streamed=True, plain=True, session=queued.session
        )
        return Call(rest, b"POST", COMPLETIONS.encode(), call.headers, data, Body(data), True, splice=splice)


def _check_fields(body: Body) -> None:
    for name in body.fields.keys() - {*_CARRIED, *_SPENT}:
        value = body.get(name)
        if not (value is None or value in _NEUTRAL[name] if name in _NEUTRAL else _unset(value)):
            raise NotResumable("it has a field that a continuation could not honour, such as tools or a seed")


def _unset(value: object) -> bool:
    return value is None or value is False or value in ("", [], {})


def _tokenize_body(body: Body) -> bytes:
    prompt = body.get("prompt")
    return body.edited({"prompt": prompt[0]}) if isinstance(prompt, list) and prompt else body.data
