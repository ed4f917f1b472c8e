"""What a worker is asked before it continues an answer, and how its replies are read."""

import re
from typing import Any

import msgspec
from msgspec import structs

from kvrouter.protocols.body import REMOVE, Body
from kvrouter.protocols.chat import ChatRequest
from kvrouter.protocols.completions import CompletionRequest
from kvrouter.protocols.events import Usage
from kvrouter.protocols.pooling import TokenizeRequest
from kvrouter.protocols.prompts import Chat, Completion, Json
from kvrouter.protocols.replies import parse
from kvrouter.protocols.request import ApiRequest
from kvrouter.protocols.resuming.broken import with_token_ids
from kvrouter.protocols.resuming.seam import NotResumable
from kvrouter.vllm.rendering.questions import question

DEFAULT_COMPLETION_TOKENS = 16
# A text is tokenized with each of these after it, and its own tokens are those that both have. No token holds
# one of them beside another character, and no template trims them.
END_MARKS = ("\x01", "\x02")

_GREETING = {"role": "user", "content": "Hi"}
_STATED_LIMIT = re.compile(rb"min_tokens must be less than or equal to max_tokens=(\d{1,9})")
_OBJECT = msgspec.json.Decoder(dict[str, Any])


def tokenize_request(model: str, prompt: Chat | Completion) -> ApiRequest:
    return TokenizeRequest(Body(question(model, prompt)))


def stand_in(prompt: Chat | Completion) -> Chat | Completion:
    """A short prompt, after which an answer is written as after this one. Raises NotResumable."""
    if isinstance(prompt, Completion):
        return Completion(prompt="Hi\n")
    if not prompt.add_generation_prompt:
        raise NotResumable("it continues a message of its prompt")
    return structs.replace(prompt, messages=[_GREETING], tools=None, documents=None)


def answered(prompt: Chat | Completion, reasoning: str, content: str) -> Chat | Completion:
    """The model's template knows the marks around reasoning, which a parser keeps from the client."""
    if isinstance(prompt, Completion):
        return Completion(prompt=f"{prompt.prompt}{content}")
    answer: Json = {"role": "assistant", "content": content}
    if reasoning:
        answer["reasoning"] = reasoning
    return structs.replace(prompt, messages=[*prompt.messages, answer], add_generation_prompt=False)


def limit_request(request: ApiRequest, context_length: int) -> ApiRequest:
    """vLLM refuses a minimum above the limit before it generates, and its message names that limit.

    Nothing else tells of a cap in the worker's generation config.
    """
    if isinstance(request, CompletionRequest):
        minimum = (request.max_tokens or DEFAULT_COMPLETION_TOKENS) + 1
        changes = {"min_tokens": minimum, "stream": False, "stream_options": REMOVE}
        return CompletionRequest(Body(request.body.edited(changes)))
    fields = {
        "model": request.model or None,
        "messages": [_GREETING],
        "max_tokens": request.max_tokens,
        "min_tokens": (request.max_tokens or context_length) + 1,
        "stream": False,
    }
    return ChatRequest(Body(msgspec.json.encode(fields)))


def read_limit(reply: bytes) -> int | None:
    if stated := _STATED_LIMIT.search(reply):
        return int(stated[1])
    # A server that answers instead shows the limit by where it stops.
    match parse(_OBJECT, reply):
        case {"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": int(tokens)}}:
            return tokens
    return None


def answer_limit(request: ApiRequest, context_left: int, stated: int | None, models_own: int | None) -> int:
    """`models_own` is from its generation config, for a worker that states none. Raises NotResumable."""
    is_completion = isinstance(request, CompletionRequest)
    asked = request.max_tokens or (DEFAULT_COMPLETION_TOKENS if is_completion else context_left)
    if stated is not None:
        return min(stated, asked)
    if models_own is None or models_own >= asked:
        return asked
    if request.max_tokens is None and not is_completion:
        return models_own
    raise NotResumable("its limit is not known")  # the model's may be a cap, or only a default


def token_ids_request(request: ApiRequest, token_id: int) -> ApiRequest:
    """For one token after that one. A release that knows nothing of such ids renders the prompt instead."""
    return type(request)(Body(request.prefill_body("", with_token_ids([token_id]))))


def took_token_ids(request: ApiRequest, reply: bytes) -> bool:
    return any(isinstance(event, Usage) and event.prompt_tokens == 1 for event in request.read_reply(reply))
