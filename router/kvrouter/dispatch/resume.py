"""Works out the request that continues a stream whose worker has failed."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from kvrouter.blocks import Prompt, pack
from kvrouter.dispatch.answer import Answer
from kvrouter.dispatch.context import RequestContext
from kvrouter.fleet.registry import Registry
from kvrouter.prompt.reader import PromptReader
from kvrouter.protocols.completions import COMPLETIONS
from kvrouter.protocols.continuation import TOKENIZE, BrokenAnswer, NotResumable
from kvrouter.protocols.request import ApiRequest
from kvrouter.scheduling.request import QueuedRequest

# For a worker to state an answer's limit, which takes no generation.
LIMIT_SECONDS = 3.0
MAX_WAIT_SECONDS = 24 * 3600.0

# Posts a request to a route of any worker that is left, and gives the reply's body.
Fetch = Callable[[bytes, ApiRequest], Awaitable[bytes]]


class Resumer:
    def __init__(self, prompts: PromptReader, registry: Registry) -> None:
        self._prompts = prompts
        self._registry = registry

    async def resume(self, first: RequestContext, answer: Answer, fetch: Fetch) -> RequestContext | None:
        """None if the answer lacked only its last events, which it now has. Raises NotResumable."""
        if answer.transcript is None:
            raise NotResumable("only streams of chat and completions can")
        transcript = answer.transcript.read()
        if transcript is None:
            raise NotResumable("it is too long")
        broken = await asyncio.to_thread(BrokenAnswer, first.request, transcript)
        prompt = first.queued.prompt
        model = self._registry.models.get(first.queued.model, self._registry.any_model)
        encoder = self._prompts.encoder(model.base)
        if not (encoder and encoder.tokenizer and first.queued.plain and prompt.exact == prompt.length):
            raise NotResumable("its tokens are not known")
        generated = await asyncio.to_thread(encoder.tokenizer.encode_pieces, broken.pieces)
        answer.output_tokens = len(generated)
        if broken.finish_reason:
            answer.output_tokens += broken.unshown_tokens
            answer.finished = True
            answer.writer.write(broken.last_events(prompt.length, answer.output_tokens), last=True)
            return None
        token_ids = prompt.token_ids(prompt.length)
        context_left = await _confirm_tokens(broken, token_ids, fetch)
        limit = await _ask_limit(broken, first.target, context_left, fetch)
        if limit is None:
            limit = broken.usual_limit(context_left, encoder.answer_limit)
        request = broken.continuation(token_ids, generated, limit)
        queued = _queued(first.queued, generated, request)
        return structs.replace(
            first, request=request, queued=queued, target=COMPLETIONS.encode(), cached_tokens=None
        )


async def _confirm_tokens(broken: BrokenAnswer, token_ids: list[int], fetch: Fetch) -> int:
    """Returns how many more tokens the context has room for, or 0 if that was not asked.

    A wrong template only costs cache hits elsewhere. Here it would change the answer.
    """
    if not broken.request.needs_tokenizer:
        return 0
    reply = await fetch(TOKENIZE.encode(), broken.tokenize_request())
    tokens, context_length = broken.read_tokenized(reply)
    if tokens != token_ids:
        raise NotResumable("the worker does not confirm its tokens")
    return context_length - len(token_ids)


async def _ask_limit(broken: BrokenAnswer, target: bytes, context_left: int, fetch: Fetch) -> int | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(LIMIT_SECONDS):
            return broken.read_limit(await fetch(target, broken.limit_request(context_left)))
    return None


def _queued(first: QueuedRequest, generated: list[int], request: ApiRequest) -> QueuedRequest:
    prompt = first.prompt
    longer = Prompt(
        prompt.tokens + pack(generated), prompt.length + len(generated), prompt.adapter, prompt.salt
    )
    # Its client is in mid-answer. It is paced like any other, but must not be shed.
    slo = replace(first.slo, max_wait=MAX_WAIT_SECONDS)
    return QueuedRequest(
        first.model,
        longer,
        time.monotonic(),
        slo,
        request.max_tokens,
        streamed=True,
        plain=True,
        session=first.session,
        base_model=first.base_model,
        resumed=True,
        slo_class=first.slo_class,
        tenant=first.tenant,
    )
