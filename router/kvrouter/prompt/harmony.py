"""The tokens of gpt-oss's chats. The only module that knows the Harmony library, which has its vocabulary.

The library holds the GIL, and its time grows with the square of a word's length. So it is given a short
piece of text or one tool at a time, and never a conversation.
"""

import re
from collections.abc import Iterator
from datetime import date
from functools import lru_cache
from importlib import import_module

import msgspec

from kvrouter.blocks import pack
from kvrouter.prompt.chat import MAX_MESSAGES
from kvrouter.prompt.deadline import check_deadline
from kvrouter.prompt.files import ModelFiles, TokenizerSource
from kvrouter.prompt.tokenizer import as_error
from kvrouter.protocols.prompts import Chat, Inexact, Json
from kvrouter.protocols.request import ApiRequest
from kvrouter.protocols.responses import ResponsesRequest
from kvrouter.protocols.text import MAX_TEXT
from kvrouter.vllm.rendering import harmony as rules
from kvrouter.vllm.rendering.harmony import Conversation, Message
from kvrouter.vllm.rendering.messages_rules import MessagesRules

PIECE_CHARS = 2048
MAX_TOOL_BYTES = 32 << 10
# An agent's next turn repeats these.
MAX_KEPT_PIECES = 8192
MAX_KEPT_TOOLS = 512

# The vocabulary's own pattern always splits after a word that a space or punctuation follows (but for
# an apostrophe), and before a word that begins a line.
_UP_TO_LAST_CUT = re.compile(
    r".*(?:[^\W_](?=[\s!-&(-/:-@\[-`{-~\u3001\u3002\uff0c])|\n(?=[^\W_]))", re.DOTALL
)
_TOOLS_OPENING = "# Tools\n\n## functions\n\nnamespace functions {\n\n"
_TOOLS_CLOSING = "} // namespace functions"


class HarmonyFormat:
    """Safe to share between threads."""

    def __init__(self, files: ModelFiles, source: TokenizerSource) -> None:
        """Raises Inexact if the library cannot be had."""
        from kvrouter.prompt.template import takes_inline_system

        try:
            self._library = import_module("openai_harmony")
            self._encoding = self._library.load_harmony_encoding("HarmonyGptOss")
        except (ImportError, RuntimeError):  # openai-harmony, in its place, may fail to download
            raise Inexact("gpt-oss needs kvrouter's extra `harmony`") from None
        self._start = self._special("<|start|>")
        self._channel = self._special("<|channel|>")
        self._message = self._special("<|message|>")
        self._end = self._special("<|end|>")
        self._call = self._special("<|call|>")
        # Salts share nothing in these, or the time saved would tell of another's prompts.
        self._piece = lru_cache(MAX_KEPT_PIECES)(self._encode_piece)
        self._tool = lru_cache(MAX_KEPT_TOOLS)(self._describe_tool)
        # vLLM decides this by the template, though it does not render with it.
        template = source.chat_template or files.templates().named.get("default")
        merges_system = not (template and takes_inline_system(template))
        self.messages_rules = MessagesRules(merges_system, effort_without_thinking="low")

    def tokens(self, request: ApiRequest, salt: str) -> bytes:
        """Raises Inexact, or anything at all if the request is malformed."""
        conversation = self._conversation(request)
        if len(conversation.messages) > MAX_MESSAGES:
            raise Inexact(f"it has over {MAX_MESSAGES} messages")
        try:
            return b"".join(self._runs(conversation, salt))
        except BaseException as error:
            raise as_error(error) from None

    def _conversation(self, request: ApiRequest) -> Conversation:
        if isinstance(request, ResponsesRequest):
            return rules.from_responses(request.body)
        chat = request.prompt()
        assert isinstance(chat, Chat)
        self.messages_rules.apply(chat)
        return rules.from_chat(chat)

    def _runs(self, conversation: Conversation, salt: str) -> Iterator[bytes]:
        messages = conversation.messages
        if conversation.instructions or conversation.functions:
            tools = self._tools(conversation.functions, salt)
            messages = [rules.developer_message(conversation.instructions, tools), *messages]
        if sum(len(text) for message in messages for text in message.texts) > MAX_TEXT:
            raise Inexact("it is too long to tokenize")
        yield self._system_message(conversation)
        for message in messages:
            yield from self._message_runs(message, salt)
        yield self._start
        yield self._text("assistant", salt)

    def _system_message(self, conversation: Conversation) -> bytes:
        library = self._library
        content = library.SystemContent.new().with_conversation_start_date(date.today().isoformat())
        if conversation.effort is not None:
            content = content.with_reasoning_effort(library.ReasoningEffort[conversation.effort.upper()])
        options = library.RenderOptions(conversation_has_function_tools=bool(conversation.functions))
        return pack(self._encoding.render(library.Message.from_role_and_content("system", content), options))

    def _message_runs(self, message: Message, salt: str) -> Iterator[bytes]:
        yield self._start
        yield self._text(message.author, salt)
        if message.channel:
            yield self._channel
            yield self._text(message.channel, salt)
        yield self._message
        for text in message.texts:
            yield self._text(text, salt)
        yield self._call if message.is_call else self._end

    def _tools(self, functions: list[Json], salt: str) -> str:
        if not functions:
            return ""
        described = []
        for function in functions:
            check_deadline()
            shown = (function["name"], function.get("description") or "", function.get("parameters"))
            spec = msgspec.json.encode(shown)
            if len(spec) > MAX_TOOL_BYTES:
                raise Inexact("one of its tools is too large")
            described.append(self._tool(spec, salt))
        return _TOOLS_OPENING + "".join(described) + _TOOLS_CLOSING

    def _describe_tool(self, spec: bytes, salt: str) -> str:
        """The library turns a schema into TypeScript only on the way to a message's tokens."""
        _pieces(spec.decode())  # it refuses a word that would take too long
        library = self._library
        tool = library.ToolDescription.new(*msgspec.json.decode(spec))
        content = library.DeveloperContent.new().with_function_tools([tool])
        ids = self._encoding.render(library.Message.from_role_and_content("developer", content))
        text: str = self._encoding.decode(ids)
        return text.partition(_TOOLS_OPENING)[2].rpartition(_TOOLS_CLOSING)[0]

    def _text(self, text: str, salt: str) -> bytes:
        runs = []
        for piece in _pieces(text):
            check_deadline()
            runs.append(self._piece(piece, salt))
        return b"".join(runs)

    def _encode_piece(self, piece: str, salt: str) -> bytes:
        """A client's text that spells a special token is ordinary text."""
        return pack(self._encoding.encode(piece, disallowed_special=()))

    def _special(self, token: str) -> bytes:
        return pack(self._encoding.encode(token, allowed_special={token}, disallowed_special=()))


def _pieces(text: str) -> list[str]:
    """Their tokens, joined, are the text's. Raises Inexact."""
    pieces = []
    start = 0
    while len(text) - start > PIECE_CHARS:
        check_deadline()
        piece = _UP_TO_LAST_CUT.match(text, start, start + PIECE_CHARS)
        if piece is None:
            raise Inexact(f"it has {PIECE_CHARS} characters in which no word ends")
        pieces.append(piece[0])
        start = piece.end()
    return [*pieces, text[start:]]
