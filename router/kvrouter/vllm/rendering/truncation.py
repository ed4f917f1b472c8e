"""Which tokens vLLM keeps under truncate_prompt_tokens."""

from kvrouter.blocks import TOKEN_BYTES
from kvrouter.protocols.prompts import Chat, Completion


def truncate(tokens: bytes, request: Chat | Completion, frame: tuple[int, int] = (0, 0)) -> bytes:
    """`frame` is how many special tokens the tokenizer has put before the text, and how many after it."""
    limit = request.truncate_prompt_tokens
    length = len(tokens) // TOKEN_BYTES
    # A limit of -1 means the worker's context length, which is not known here.
    if limit is None or not 0 <= limit < length:
        return tokens
    if request.truncation_side == "right":
        return tokens[: limit * TOKEN_BYTES]
    if request.truncation_side == "left":
        return tokens[(length - limit) * TOKEN_BYTES :]
    # With no side named, vLLM lets the tokenizer truncate, and that keeps BOS and EOS.
    before, after = frame
    kept_at_end = max(limit - before, after)
    return tokens[: before * TOKEN_BYTES] + tokens[(length - kept_at_end) * TOKEN_BYTES :]
