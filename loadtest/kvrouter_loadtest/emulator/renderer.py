"""From a request to its token ids. A fleet's workers share one renderer."""

from array import array
from functools import lru_cache

import msgspec

from kvrouter.blocks import pack
from kvrouter.prompt.encoder import Encoder
from kvrouter.protocols.body import Body
from kvrouter.protocols.routes import ROUTES
from kvrouter_loadtest.emulator.protocol import (
    COMPLETIONS_PATH,
    MODEL_NAME,
    RESPONSES_PATH,
    ApiError,
    Params,
    parse,
)

# Some routers ask every worker to render each prompt. Real workers would do that on a CPU each.
RECENT_RENDERS = 16


class Renderer:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.render = lru_cache(RECENT_RENDERS)(self._render)

    def tokenize(self, params: Params, data: bytes, path: str) -> list[bytes]:
        """Packed token ids for each of the request's prompts."""
        if params.model not in (None, MODEL_NAME):
            raise ApiError(404, f"The model `{params.model}` does not exist.", "model")
        if path != COMPLETIONS_PATH:
            return [self._tokenize_chat(params, data, path)]
        return [
            self._encode(prompt) if isinstance(prompt, str) else pack(prompt) for prompt in params.prompts()
        ]

    def _tokenize_chat(self, params: Params, data: bytes, path: str) -> bytes:
        field = "input" if path == RESPONSES_PATH else "messages"
        if not getattr(params, field):
            raise ApiError(400, f"{field} must not be empty", field)
        if params.kv_transfer_params and params.kv_transfer_params.prompt_token_ids:
            return pack(params.kv_transfer_params.prompt_token_ids)
        return self._encoder.encode(ROUTES[path](Body(data))).tokens

    def _render(self, data: bytes, path: str) -> bytes:
        """The body of a /render route's reply."""
        prompts = [
            {"token_ids": array("I", each).tolist()} for each in self.tokenize(parse(data), data, path)
        ]
        return msgspec.json.encode(prompts if path == COMPLETIONS_PATH else prompts[0])

    def _encode(self, text: str) -> bytes:
        return self._encoder.encode(
            ROUTES[COMPLETIONS_PATH](Body(msgspec.json.encode({"prompt": text})))
        ).tokens
