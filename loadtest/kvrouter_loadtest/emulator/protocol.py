"""The request fields that an emulated worker acts on, and vLLM's errors. Other fields are ignored."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

MODEL_NAME = "emulated"
SYSTEM_FINGERPRINT = "vllm-emulated"
CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
MESSAGES_PATH = "/v1/messages"
RESPONSES_PATH = "/v1/responses"
MAX_CHOICES = 128
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}

Positive = Annotated[int, Meta(ge=1)]
Stop = Annotated[str, Meta(min_length=1)]
TokenIds = list[Annotated[int, Meta(ge=0, lt=2**32)]]


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        self.status = status
        self.body = {
            "error": {"message": message, "type": _ERROR_TYPES[status], "param": param, "code": status}
        }


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TransferParams(Struct):
    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_engine_id: str | None = None
    remote_request_id: str | None = None
    remote_prefill_cached_tokens: int | None = None
    prompt_token_ids: TokenIds | None = None


class Params(Struct):
    model: str | None = None
    prompt: str | list[Any] | None = None
    messages: list[dict[str, Any]] | None = None
    input: str | list[Any] | None = None
    max_tokens: Positive | None = None
    max_output_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    min_tokens: int | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stop: Stop | list[Stop] | None = None
    stop_sequences: list[Stop] | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    return_token_ids: bool | None = None
    kv_transfer_params: TransferParams | None = None

    def __post_init__(self) -> None:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream=true")

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens or self.max_output_tokens

    @property
    def stops(self) -> list[str]:
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or self.stop_sequences or []

    def prompts(self) -> list[str] | list[list[int]]:
        """A completion's prompt is text, token ids, or a list of either."""
        prompt = self.prompt
        if not prompt:
            raise ApiError(400, "prompt must not be empty", "prompt")
        batch = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
        try:
            if isinstance(batch[0], str):
                return msgspec.convert(batch, list[str])
            return msgspec.convert(batch, list[TokenIds])
        except msgspec.ValidationError as error:
            raise ApiError(400, str(error), "prompt") from None


def parse(data: bytes) -> Params:
    try:
        return msgspec.json.decode(data, type=Params)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, str(error)) from None
