"""KV connectors: what a prefill leg and a decode leg must say so that the KV moves between them."""

from typing import Protocol

from msgspec import Raw

from kvrouter.prompt.body import REMOVE, Body


class Connector(Protocol):
    """A handshake in which the prefiller's reply carries a single-use handle for the decoder."""

    def prefill_body(self, body: Body) -> bytes: ...

    def handle(self, prefill_reply: Body) -> Raw | None:
        """None if the prefiller pinned nothing."""

    def decode_body(self, body: Body, handle: Raw) -> bytes: ...

    def release_body(self, body: Body, handle: Raw) -> bytes:
        """A request to a decoder that frees the prefiller's blocks at the least cost."""


class NixlPull:
    def prefill_body(self, body: Body) -> bytes:
        asks_for_handle = {
            "do_remote_decode": True,
            "do_remote_prefill": False,
            "remote_engine_id": None,
            "remote_block_ids": None,
            "remote_host": None,
            "remote_port": None,
        }
        return _one_token(body, asks_for_handle)

    def handle(self, prefill_reply: Body) -> Raw | None:
        return prefill_reply.fields["kv_transfer_params"] if prefill_reply.get("kv_transfer_params") else None

    def decode_body(self, body: Body, handle: Raw) -> bytes:
        return body.edited({"kv_transfer_params": handle})

    def release_body(self, body: Body, handle: Raw) -> bytes:
        # vLLM has no release route, and only a read frees the blocks on every version.
        return _one_token(body, handle)


CONNECTORS: dict[str, type[Connector]] = {"nixl": NixlPull}


_NEED_PROMPT_LOGITS = ("prompt_logprobs", "prompt_logprob_token_ids", "routed_experts_prompt_start")
_RARE = frozenset({"n", "best_of", "use_beam_search", "echo", "prompt_embeds", *_NEED_PROMPT_LOGITS})


def is_plain_generation(body: Body) -> bool:
    """One sequence, which needs nothing of the prompt but its KV.

    One handle serves one sequence, and a decoder has no logits for the prompt. Odd values fail this test
    too: vLLM may coerce them ("n": "3"), or reject the decode leg without freeing the prefiller's blocks.
    """
    get = body.get
    limit, minimum = get("max_completion_tokens", get("max_tokens")), get("min_tokens", 0)
    return (
        (_RARE.isdisjoint(body.fields) or _rare_fields_are_plain(body))
        and not _is_batch(body)
        and type(minimum) is int
        and (limit is None or (type(limit) is int and limit >= max(minimum, 1)))
        and ((stream := get("stream", False)) is True or (stream is False and get("stream_options") is None))
    )


def _rare_fields_are_plain(body: Body) -> bool:
    get = body.get
    return (
        get("n", 1) == get("best_of", 1) == 1
        and not (get("use_beam_search") or get("echo") or "prompt_embeds" in body.fields)
        and all(get(name) is None for name in _NEED_PROMPT_LOGITS)
    )


def _is_batch(body: Body) -> bool:
    raw = body.fields.get("prompt")
    # A text, or a long list of ids, need not be decoded to tell.
    if raw is None or (start := bytes(memoryview(raw)[:2])).startswith(b'"') or start[1:].isdigit():
        return False
    prompts = body.get("prompt")
    return isinstance(prompts, list) and len(prompts) > 1 and not isinstance(prompts[0], int)


def _one_token(body: Body, transfer_params: object) -> bytes:
    return body.edited(
        {
            "max_tokens": 1,
            "max_completion_tokens": 1 if "max_completion_tokens" in body.fields else REMOVE,
            "stream": False,
            "stream_options": REMOVE,
            "min_tokens": REMOVE,
            "kv_transfer_params": transfer_params,
        }
    )
