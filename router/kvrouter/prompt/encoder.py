"""A request to the token ids that vLLM will compute for it, or failing that, to text."""

import logging
from collections.abc import Sequence

from kvrouter.blocks import TOKEN_BYTES, Prompt, pack
from kvrouter.prompt.chat import ChatFormat, RenderedWithMedia
from kvrouter.prompt.deadline import check_deadline
from kvrouter.prompt.files import ModelFiles, TokenizerSource
from kvrouter.prompt.harmony import HarmonyFormat
from kvrouter.prompt.history import MIN_CHARS, History
from kvrouter.prompt.tokenizer import Tokenizer
from kvrouter.protocols.chat import CHAT
from kvrouter.protocols.media import stand_in
from kvrouter.protocols.messages import MESSAGES
from kvrouter.protocols.prompts import Chat, Completion, Generate, Inexact, Text
from kvrouter.protocols.request import ApiRequest
from kvrouter.protocols.responses import RESPONSES
from kvrouter.protocols.text import MAX_TEXT
from kvrouter.vllm.rendering.completions import completion_batch, generate_prompt
from kvrouter.vllm.rendering.templates import uses_harmony
from kvrouter.vllm.rendering.truncation import truncate

log = logging.getLogger("kvrouter.prompt")

MAX_BATCH = 4096
MAX_REASONS = 32


class Encoder:
    """Safe to share between threads. With no tokenizer, token ids are exact and all else is text."""

    def __init__(
        self,
        tokenizer: Tokenizer | None = None,
        chat: ChatFormat | HarmonyFormat | None = None,
        status: str = "exact",
    ) -> None:
        self.tokenizer = tokenizer
        self.chat_format = chat
        self.status = status
        self.hub_problem = ""  # why its files are the cache's, which the hub has not confirmed
        self.answer_limit: int | None = None  # by the model's generation config
        self._reasons: set[str] = set()
        self._history: History | None = None
        if tokenizer and isinstance(chat, ChatFormat):
            mark = tokenizer.mark_in(chat.sample())
            if mark:
                self._history = History(tokenizer, mark)

    def encode(self, request: ApiRequest) -> Prompt:
        """Raises only TimeoutError, at a deadline. A malformed request is matched as text."""
        if not request.runs_model:
            return Prompt()
        salt = request.salt
        prompt = None
        try:
            prompt = self._exact(request, salt)
        except TimeoutError:
            raise
        except Inexact as why:
            self.log_once(str(why))
        except Exception as error:
            # Only the error's type is logged: templates and decoders quote the prompt in their messages.
            self.log_once(f"encoding raised {type(error).__name__}")
        prompt = prompt or _from_text(request.text())
        prompt.salt = salt
        return prompt

    def _exact(self, request: ApiRequest, salt: str) -> Prompt | None:
        """None where the lack of a tokenizer or a template has already been reported."""
        if request.body.too_large_to_decode:
            raise Inexact("its body is too large to decode")
        if request.needs_tokenizer and not self.tokenizer:
            return None
        if isinstance(self.chat_format, HarmonyFormat) and request.path in (CHAT, MESSAGES, RESPONSES):
            tokens = self.chat_format.tokens(request, salt)
            return Prompt(tokens, len(tokens) // TOKEN_BYTES)
        source = request.prompt()
        if isinstance(source, Chat):
            return self._chat(source, salt)
        if isinstance(source, Completion):
            return self._completion(source)
        if isinstance(source, Generate):
            return generate_prompt(source)
        return None

    def _completion(self, request: Completion) -> Prompt | None:
        batch = completion_batch(request)
        if isinstance(batch[0], str) and not self.tokenizer:
            return None
        if len(batch) > MAX_BATCH or sum(map(len, batch)) > MAX_TEXT:
            raise Inexact("it is too long to tokenize")
        first = self._sequence(batch[0], request)
        others = []
        for each in batch[1:]:
            check_deadline()
            others.append(self._sequence(each, request))
        return Prompt(first, len(first) // TOKEN_BYTES, batched_tokens=sum(map(len, others)) // TOKEN_BYTES)

    def _chat(self, request: Chat, salt: str) -> Prompt | None:
        if not isinstance(self.chat_format, ChatFormat):
            return None
        rendered = self.chat_format.render(request)
        if isinstance(rendered, RenderedWithMedia):
            return self._chat_with_media(rendered, request)
        if len(rendered) > MAX_TEXT:
            raise Inexact("it is too long to tokenize")
        is_only_its_text = request.truncate_prompt_tokens is None and not request.add_special_tokens
        if self._history and is_only_its_text and len(rendered) > MIN_CHARS:
            return self._history.encode(rendered, salt)
        tokens = self._sequence(rendered, request)
        return Prompt(tokens, len(tokens) // TOKEN_BYTES)

    def _chat_with_media(self, rendered: RenderedWithMedia, request: Chat) -> Prompt:
        """It is exact as far as the first media part, or the first placeholder if that comes sooner."""
        assert self.tokenizer
        if sum(map(len, rendered.pieces)) > MAX_TEXT:
            raise Inexact("it is too long to tokenize")
        if request.truncate_prompt_tokens is not None:
            raise Inexact("it truncates a prompt with media")
        opening = self._sequence(rendered.pieces[0], request)
        runs = [opening]
        digests = rendered.pieces[1::2]
        texts = rendered.pieces[2::2]
        # A client's text can look like a mark, and then names no part.
        sizes = [rendered.media_tokens.get(digest, 0) for digest in digests]
        if sum(sizes) * TOKEN_BYTES > MAX_TEXT:
            raise Inexact("its media are too large")
        for digest, size, text in zip(digests, sizes, texts, strict=True):
            runs.append(stand_in(digest, size))
            runs.append(self.tokenizer.pack(text, False))
        exact = len(opening) // TOKEN_BYTES
        if rendered.with_placeholders is not None:
            with_placeholders = self._sequence(rendered.with_placeholders, request)
            exact = common_length(opening, with_placeholders) // TOKEN_BYTES
        return Prompt(b"".join(runs), exact)

    def _sequence(self, given: str | list[int], request: Completion | Chat) -> bytes:
        if not isinstance(given, str):
            return truncate(pack(given), request)
        assert self.tokenizer
        tokens = self.tokenizer.pack(given, request.add_special_tokens)
        if request.truncate_prompt_tokens is None:
            return tokens
        if request.add_special_tokens:
            return truncate(tokens, request, self.tokenizer.frame())
        return truncate(tokens, request)

    def log_once(self, why: str) -> None:
        if why not in self._reasons and len(self._reasons) < MAX_REASONS:
            self._reasons.add(why)
            log.warning("A request is matched as text: %s. Others like it will not be logged.", why)


def _from_text(text: Text) -> Prompt:
    """Four bytes make a stand-in token."""
    whole = len(text.first) - len(text.first) % TOKEN_BYTES
    return Prompt(text.first[:whole], batched_tokens=text.batched_bytes // TOKEN_BYTES)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of what both begin with."""
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))


def load_encoder(source: TokenizerSource) -> Encoder:
    """Blocks on the disk, and on the hub for a hub id. Raises if there is no tokenizer to be had."""
    files = ModelFiles(source)
    tokenizer = Tokenizer(files)
    chat_format = HarmonyFormat if uses_harmony(files.model_config) else ChatFormat
    try:
        encoder = Encoder(tokenizer, chat_format(files, source))
    except Inexact as why:
        log.warning("The router cannot render the chats of %s: %s.", source.location, why)
        encoder = Encoder(tokenizer, status=f"text: chat only, as {why}")
    encoder.hub_problem = files.hub_problem
    encoder.answer_limit = files.answer_limit()
    return encoder
