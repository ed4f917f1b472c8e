"""The prompts that need no template: completions, and the token ids of vLLM's own generate route."""

from kvrouter.blocks import TOKEN_BYTES, Prompt, pack
from kvrouter.protocols.media import digest, stand_in
from kvrouter.protocols.prompts import Completion, Generate, Inexact

# A media part's hash is written over so many of its placeholder ids.
_HASH_TOKENS = 2


def completion_batch(request: Completion) -> list[str | list[int]]:
    """Each prompt, as text or as token ids. Raises Inexact."""
    if request.prompt_embeds:
        raise Inexact("it has prompt_embeds")
    given = request.prompt
    if given is None:
        raise Inexact("it has no prompt")
    if isinstance(given, str) or isinstance(given[0], int):
        return [given]
    return given


def generate_prompt(request: Generate) -> Prompt:
    tokens = pack(request.token_ids)
    if request.content_parts:  # their places among the ids are known only to the model's processor
        return Prompt(stand_in(digest(request.content_parts)) + tokens)
    exact = len(request.token_ids)
    if not request.features:
        return Prompt(tokens, exact)
    # Every image has the same placeholder ids, so its hash is written over their start.
    edited = bytearray(tokens)
    for kind, places in request.features.mm_placeholders.items():
        for place, media_hash in zip(places, request.features.mm_hashes[kind], strict=True):
            if 0 <= place.offset < len(request.token_ids):
                start = place.offset * TOKEN_BYTES
                end = start + _HASH_TOKENS * TOKEN_BYTES
                edited[start:end] = stand_in(digest(media_hash), _HASH_TOKENS)
                exact = min(exact, place.offset)
    return Prompt(bytes(edited[: len(tokens)]), exact)
