"""What the APIs that generate an answer share."""

from typing import Any, ClassVar

from kvrouter.protocols.body import REMOVE, Body, as_flag
from kvrouter.protocols.request import ApiRequest

_NEED_PROMPT_LOGITS = ("prompt_logprobs", "prompt_logprob_token_ids", "routed_experts_prompt_start")
# All that `_is_one_sequence` reads. Most requests have none.
_SEQUENCE_FIELDS = frozenset(
    ("n", "best_of", "use_beam_search", "echo", "prompt_embeds", "min_tokens", *_NEED_PROMPT_LOGITS)
)


class GenerationRequest(ApiRequest):
    generates = True
    # The fields that limit its answer. The first that is set counts.
    limit_fields: ClassVar[tuple[str, ...]] = ("max_tokens",)
    splittable: ClassVar[bool] = True

    def __init__(self, body: Body) -> None:
        self.body = body
        limit = self._given_limit()
        if type(limit) is int and limit > 0:
            self.max_tokens = limit
        stream = body.setting("stream", False)
        self.streamed = as_flag(stream) is True
        # vLLM may coerce an odd value ("n": "3"), or reject the decode leg and leave the prefill pinned.
        valid_limit = limit is None or self.max_tokens is not None
        valid_stream = stream is True or (stream is False and body.setting("stream_options") is None)
        self.plain = self.splittable and valid_limit and valid_stream and self._is_one_sequence()

    @property
    def hides_reasoning(self) -> bool:
        return as_flag(self.body.setting("include_reasoning")) is False

    def _given_limit(self) -> Any:
        for name in self.limit_fields:
            if (limit := self.body.setting(name)) is not None:
                return limit
        return None

    def _is_one_sequence(self) -> bool:
        """One handle serves one sequence, and a decoder has no logits for the prompt."""
        body = self.body
        if _SEQUENCE_FIELDS.isdisjoint(body.fields):
            return True
        if body.setting("n", 1) != 1 or body.setting("best_of", 1) != 1 or body.setting("use_beam_search"):
            return False
        if body.setting("echo") or "prompt_embeds" in body.fields:
            return False
        if any(body.setting(name) is not None for name in _NEED_PROMPT_LOGITS):
            return False
        minimum = body.setting("min_tokens", 0)
        return type(minimum) is int and minimum <= (self.max_tokens or minimum)

    def _prefill_changes(self, request_id: str) -> dict[str, object]:
        limits = [name for name in self.limit_fields if name in self.body.fields]
        return {
            self.limit_fields[-1]: 1,
            **dict.fromkeys(limits, 1),
            "stream": False,
            "stream_options": REMOVE,
            "min_tokens": REMOVE,
        }

    def _never_stop_changes(self) -> dict[str, object]:
        # A stop string does not reach the engine, but it would hide the length cap in the reply.
        return {"ignore_eos": True, "stop_token_ids": REMOVE, "stop": REMOVE}
