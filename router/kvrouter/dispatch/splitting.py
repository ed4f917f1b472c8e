"""Which requests can be split, and how their bodies change for a leg."""

from typing import Any

from msgspec import Raw

from kvrouter.prompt.encoder import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from kvrouter.protocols.body import REMOVE, Body

_NEED_PROMPT_LOGITS = ("prompt_logprobs", "prompt_logprob_token_ids", "routed_experts_prompt_start")
_RARE = frozenset(
    {"n", "best_of", "use_beam_search", "echo", "prompt_embeds", "min_tokens", *_NEED_PROMPT_LOGITS}
)
_ONE_TURN = (CHAT, COMPLETIONS, MESSAGES)


def token_limit(path: str, body: Body) -> Any:
    """As the client gave it."""
    for name in ("max_completion_tokens", "max_tokens", "max_output_tokens")[path == COMPLETIONS :]:
        if name in body.fields and (limit := body.get(name)) is not None:
            return limit
    return None


def is_plain_generation(path: str, body: Body, limit: Any, stream: object) -> bool:
    """One sequence, which needs nothing of the prompt but its KV.

    One handle serves one sequence, and a decoder has no logits for the prompt. Odd values fail this test
    too: vLLM may coerce them ("n": "3"), or reject the decode leg without freeing the prefiller's blocks.
    """
    return (
        (path in _ONE_TURN or (path == RESPONSES and _is_one_turn(body)))
        and (limit is None or (type(limit) is int and limit >= 1))
        and (_RARE.isdisjoint(body.fields) or _rare_fields_are_plain(body, limit))
        and not ("prompt" in body.fields and _is_batch(body))
        and (stream is True or (stream is False and body.get("stream_options") is None))
    )


def _rare_fields_are_plain(body: Body, limit: int | None) -> bool:
    get = body.get
    return (
        get("n", 1) == get("best_of", 1) == 1
        and not (get("use_beam_search") or get("echo") or "prompt_embeds" in body.fields)
        and all(get(name) is None for name in _NEED_PROMPT_LOGITS)
        and type(minimum := get("min_tokens", 0)) is int
        and (limit is None or limit >= minimum)
    )


def _is_batch(body: Body) -> bool:
    # A text, or a long list of ids, need not be decoded to tell.
    if (start := bytes(memoryview(body.fields["prompt"])[:2])).startswith(b'"') or start[1:].isdigit():
        return False
    prompts = body.get("prompt")
    return isinstance(prompts, list) and len(prompts) > 1 and not isinstance(prompts[0], int)


def _is_one_turn(body: Body) -> bool:
    """An earlier response is on one worker alone, and a built-in tool makes the worker generate again."""
    tools = body.get("tools", [])
    own_tools = isinstance(tools, list) and all(
        isinstance(t, dict) and t.get("type") == "function" for t in tools
    )
    return own_tools and not (body.get("previous_response_id") or body.get("background"))


def with_params(body: Body, params: object) -> bytes:
    return body.data if params is None else body.edited(_params(params))


def one_token(target: bytes, body: Body, params: object) -> bytes:
    changes: dict[str, object]
    if target.startswith(RESPONSES.encode()):
        changes = {"max_output_tokens": 1, "store": False}
    else:
        newer = 1 if "max_completion_tokens" in body.fields else REMOVE
        changes = {"max_tokens": 1, "max_completion_tokens": newer}
    if target.startswith(MESSAGES.encode()) and b'"budget_tokens"' in bytes(body.fields.get("thinking", b"")):
        changes["thinking"] = REMOVE  # a budget must be under the limit, and does not change the prompt
    return body.edited(
        {**changes, "stream": False, "stream_options": REMOVE, "min_tokens": REMOVE, **_params(params)}
    )


def _params(params: object) -> dict[str, object]:
    return (
        {} if params is None else {"kv_transfer_params": Raw(params) if isinstance(params, bytes) else params}
    )
