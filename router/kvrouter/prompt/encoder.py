"""A request to the token ids that vLLM will compute for it, or failing that, to text."""

import logging
from itertools import takewhile
from operator import eq
from typing import Any

from kvrouter.blocks import TOKEN_BYTES, Prompt, pack
from kvrouter.prompt.chat import ChatFormat
from kvrouter.prompt.files import ModelFiles, TokenizerSource
from kvrouter.prompt.history import MIN_CHARS, History
from kvrouter.prompt.tokenizer import Tokenizer
from kvrouter.protocols.media import digest, stand_in
from kvrouter.protocols.prompts import Chat, Completion, Generate, Inexact, Text
from kvrouter.protocols.request import ApiRequest
from kvrouter.protocols.text import MAX_DECODED_BYTES, MAX_TEXT

log = logging.getLogger("kvrouter.prompt")

MAX_BATCH = 4096
MAX_REASONS = 32


class Encoder:
    """Safe to share between threads. With no tokenizer, token ids are exact and all else is text."""

    def __init__(
        self, tokenizer: Tokenizer | None = None, chat: ChatFormat | None = None, status: str = "exact"
    ) -> None:
        self.tokenizer = tokenizer
        self._chat_format = chat
        self.status = status
        self.hub_problem = ""  # why its files are the cache's, which the hub has not confirmed
        self.answer_limit: int | None = None  # by the model's generation config
        self._reasons: set[str] = set()
        mark = tokenizer.mark_in(chat.sample()) if tokenizer and chat else None
        self._history = History(tokenizer, mark) if tokenizer and mark else None

    def encode(self, request: ApiRequest) -> Prompt:
        """Never raises. Validation is the engine's job, so a malformed request is matched as text."""
        if not request.runs_model:
            return Prompt()
        salt = request.salt
        try:
            prompt = self._exact(request, salt)
        except Exception as error:
            # Only the error's type is logged: templates and decoders quote the prompt in their messages.
            why = str(error) if isinstance(error, Inexact) else f"encoding raised {type(error).__name__}"
            self._stepped_down(why)
            prompt = None
        prompt = prompt or _from_text(request.text())
        prompt.salt = salt
        prompt.converted = request.converted
        return prompt

    def _exact(self, request: ApiRequest, salt: str) -> Prompt | None:
        """None where the lack of a tokenizer or a template has already been reported."""
        if request.size > MAX_DECODED_BYTES:
            raise Inexact("its body is too large to decode")
        if request.needs_tokenizer and not self.tokenizer:
            return None
        source = request.prompt()
        if isinstance(source, Chat):
            return self._chat(self._chat_format, source, salt) if self._chat_format else None
        if isinstance(source, Completion):
            return self._completion(source)
        return _generate(source) if source else None

    def _completion(self, request: Completion) -> Prompt | None:
        if request.prompt_embeds:
            raise Inexact("it has prompt_embeds")
        given = request.prompt
        batch: list[Any] = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
        if isinstance(batch[0], str) and not self.tokenizer:
            return None
        if len(batch) > MAX_BATCH or sum(map(len, batch)) > MAX_TEXT:
            raise Inexact("it is too long to tokenize")
        first, *others = (self._sequence(each, request) for each in batch)
        return Prompt(first, len(first) // TOKEN_BYTES, batched_tokens=sum(map(len, others)) // TOKEN_BYTES)

    def _chat(self, chat_format: ChatFormat, request: Chat, salt: str) -> Prompt:
        assert self.tokenizer
        rendered = chat_format.render(request)
        pieces, with_placeholders = rendered.pieces, rendered.with_placeholders
        text, text_only = pieces[0], len(pieces) == 1 and with_placeholders is None
        if (len(text) if text_only else sum(map(len, pieces))) > MAX_TEXT:
            raise Inexact("it is too long to tokenize")
        if request.truncate_prompt_tokens is not None or request.add_special_tokens:
            ids = self._sequence(text, request)
        elif len(text) > MIN_CHARS and text_only and self._history:
            return self._history.encode(text, salt)
        else:
            ids = self.tokenizer.pack(text, False)
        if text_only:
            return Prompt(ids, len(ids) // TOKEN_BYTES)
        if request.truncate_prompt_tokens is not None:
            raise Inexact("it truncates a prompt with media")
        runs = [ids]
        for media, text in zip(pieces[1::2], pieces[2::2], strict=True):
            runs += stand_in(media), self.tokenizer.pack(text, False)
        engine_ids = ids if with_placeholders is None else self._sequence(with_placeholders, request)
        return Prompt(b"".join(runs), exact=sum(takewhile(bool, map(eq, ids, engine_ids))) // TOKEN_BYTES)

    def _sequence(self, given: str | list[int], request: Completion | Chat) -> bytes:
        before = after = 0
        limit, side = request.truncate_prompt_tokens, request.truncation_side
        if isinstance(given, str):
            assert self.tokenizer
            tokens = self.tokenizer.pack(given, request.add_special_tokens)
            # With no side named, vLLM lets the tokenizer truncate, and that keeps BOS and EOS.
            if limit is not None and side is None and request.add_special_tokens:
                before, after = self.tokenizer.frame()
        else:
            tokens = pack(given)
        # A limit of -1 means the worker's context length, which is not known here.
        if limit is None or not 0 <= limit < len(tokens) // TOKEN_BYTES:
            return tokens
        if side == "right":
            return tokens[: limit * TOKEN_BYTES]
        return (
            tokens[: before * TOKEN_BYTES] + tokens[len(tokens) - max(limit - before, after) * TOKEN_BYTES :]
        )

    def _stepped_down(self, why: str) -> None:
        if why not in self._reasons and len(self._reasons) < MAX_REASONS:
            self._reasons.add(why)
            log.warning("A request is matched as text: %s. Others like it will not be logged.", why)


def _from_text(text: Text) -> Prompt:
    """Four bytes make a stand-in token."""
    whole = len(text.first) - len(text.first) % TOKEN_BYTES
    return Prompt(text.first[:whole], batched_tokens=text.batched_bytes // TOKEN_BYTES)


def _generate(request: Generate) -> Prompt:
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
                edited[start : start + 2 * TOKEN_BYTES] = stand_in(digest(media_hash), 2)
                exact = min(exact, place.offset)
    return Prompt(bytes(edited[: len(tokens)]), exact)


def load_encoder(source: TokenizerSource) -> Encoder:
    """Blocks on the disk, and on the hub for a hub id. Raises if there is no tokenizer to be had."""
    files = ModelFiles(source)
    tokenizer = Tokenizer(files)
    try:
        encoder = Encoder(tokenizer, ChatFormat(files, source))
    except Inexact as why:
        log.warning("Chat for %s is matched as text: %s.", source.location, why)
        encoder = Encoder(tokenizer, status=f"text: chat only, as {why}")
    encoder.hub_problem = files.hub_problem
    encoder.answer_limit = files.answer_limit()
    return encoder
