"""Has a worker tokenize the prompts that the router cannot: vLLM builds some models' in Python."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum
from math import inf
from queue import Full
from time import monotonic

from msgspec import Struct
from xxhash import xxh3_128_digest

from kvrouter.blocks import TOKEN_BYTES, Prompt, pack
from kvrouter.http.errors import UpstreamError
from kvrouter.protocols.chat import CHAT
from kvrouter.protocols.media import media_tokens
from kvrouter.protocols.messages import COUNT_TOKENS
from kvrouter.protocols.probes import sample_chat
from kvrouter.protocols.prompts import Chat, Completion, Inexact
from kvrouter.protocols.request import ApiRequest
from kvrouter.vllm.rendering.messages_rules import (
    EFFORTS,
    INLINE_SYSTEM,
    MessagesRules,
    effort_without_thinking,
    greeting,
)
from kvrouter.vllm.rendering.questions import RENDER, Tokenized, question, read_tokenized, replace_media
from kvrouter.vllm.routes import TOKENIZE

log = logging.getLogger("kvrouter.prompt")

DEADLINE_SECONDS = 2.0
MAX_OPEN_QUESTIONS = 256
MAX_CACHED_BYTES = 32 << 20
MAX_CACHED_PROMPTS = 4096
PROBE_SECONDS = 300.0
RETRY_SECONDS = 5.0  # after a probe that no worker answered

# Posts a body to a route of one of the model's workers. Gives the reply's body, or raises UpstreamError.
Post = Callable[[str, bytes], Awaitable[bytes]]


class Route(Enum):
    """What the model's workers offer."""

    NONE = "no route of the workers gives them"
    HARMONY = "the workers give gpt-oss's tokens only if they are started with --enable-scale-out"
    TOKENIZE = "from the workers' /tokenize"
    RENDER = "from the workers' /render routes"


class Question(Struct):
    path: str
    body: bytes
    salt: str
    media_tokens: int = 0
    key: bytes = b""

    def __post_init__(self) -> None:
        # With the salt, so that the time of an answer tells nothing of another tenant's prompts.
        self.key = xxh3_128_digest(self.body) + xxh3_128_digest(repr((self.path, self.salt)).encode())

    def prompt(self, tokens: bytes) -> Prompt:
        if self.media_tokens:
            # It still matches the workers' blocks as far as the first media part, wherever that is.
            return Prompt(tokens, 0, salt=self.salt, batched_tokens=self.media_tokens)
        return Prompt(tokens, len(tokens) // TOKEN_BYTES, salt=self.salt)


class RemoteTokenizer:
    """Of one model."""

    def __init__(self, model: str, post: Post) -> None:
        self.route = Route.NONE
        self.rules = MessagesRules()
        self._model = model
        self._post = post
        self._probe: asyncio.Task[None] | None = None
        self._was_probed = False
        self._next_probe = 0.0
        self._open_questions = 0
        self.doubted_until = 0.0
        self._cache: OrderedDict[bytes, bytes] = OrderedDict()
        self._cached_bytes = 0

    @property
    def works(self) -> bool:
        return self.route in (Route.TOKENIZE, Route.RENDER) and monotonic() >= self.doubted_until

    def probe_if_due(self) -> None:
        if monotonic() >= self._next_probe:
            self._next_probe = inf
            self._probe = asyncio.create_task(self._find_route())

    async def wait_for_first_probe(self) -> None:
        self.probe_if_due()
        if self._probe and not self._probe.done() and not self._was_probed:
            await asyncio.wait([self._probe], timeout=DEADLINE_SECONDS)

    def close(self) -> None:
        if self._probe:
            self._probe.cancel()

    def question(self, request: ApiRequest) -> Question:
        """Safe in any thread. Raises Inexact, or anything at all if the request is malformed."""
        if request.body.too_large_to_decode:
            raise Inexact("its body is too large to decode")
        source = request.prompt()
        assert isinstance(source, Chat | Completion)
        media = []
        if isinstance(source, Chat):
            media = replace_media(source)
            if self.route is Route.RENDER and not media:
                return Question(request.path + RENDER, request.body.data, request.salt)
            self.rules.apply(source)
        return Question(
            TOKENIZE, question(request.model, source), request.salt, sum(map(media_tokens, media))
        )

    def recall(self, asked: Question) -> bytes | None:
        if asked.key in self._cache:
            self._cache.move_to_end(asked.key)
        return self._cache.get(asked.key)

    def remember(self, asked: Question, tokens: bytes) -> None:
        if asked.key in self._cache:
            return
        self._cache[asked.key] = tokens
        self._cached_bytes += len(tokens)
        while self._cached_bytes > MAX_CACHED_BYTES or len(self._cache) > MAX_CACHED_PROMPTS:
            _, dropped = self._cache.popitem(last=False)
            self._cached_bytes -= len(dropped)

    async def ask(self, asked: Question) -> bytes:
        """Raises UpstreamError, TimeoutError at the deadline, and Full rather than add to a long queue."""
        if self._open_questions >= MAX_OPEN_QUESTIONS:
            raise Full
        self._open_questions += 1
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                return await self._post(asked.path, asked.body)
        finally:
            self._open_questions -= 1

    async def _find_route(self) -> None:
        """It is looked for again from time to time, since workers restart with other flags."""
        wait = RETRY_SECONDS
        with suppress(UpstreamError):
            route = await self._try_routes()
            if route is Route.TOKENIZE or route is Route.RENDER:
                self.rules = await self._try_rules()
            if route is not self.route:
                log.info("The tokens of %r: %s.", self._model, route.value)
            self.route = route
            wait = PROBE_SECONDS
        self._was_probed = True
        self._next_probe = monotonic() + wait

    async def _try_routes(self) -> Route:
        if read_tokenized(await self._post(CHAT + RENDER, sample_chat(self._model))).ids:
            return Route.RENDER
        tokenized = await self._tokenize(greeting(None), return_token_strs=True)
        if tokenized.is_harmony:
            return Route.HARMONY
        return Route.TOKENIZE if tokenized.ids else Route.NONE

    async def _try_rules(self) -> MessagesRules:
        greetings = {effort: (await self._tokenize(greeting(effort))).ids or None for effort in EFFORTS}
        inline = Chat(messages=INLINE_SYSTEM)
        counted = read_tokenized(await self._post(COUNT_TOKENS, question(self._model, inline))).input_tokens
        keeps_system_inline = 0 < counted == len((await self._tokenize(inline)).ids)
        return MessagesRules(not keeps_system_inline, effort_without_thinking(greetings))

    async def _tokenize(self, chat: Chat, **more: object) -> Tokenized:
        return read_tokenized(await self._post(TOKENIZE, question(self._model, chat, **more)))


def packed_answer(reply: bytes) -> bytes:
    """Raises Inexact."""
    ids = read_tokenized(reply).ids
    if not ids:
        raise Inexact("the worker that was asked for its tokens gave none")
    return pack(ids)
