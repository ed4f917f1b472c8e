"""Text to token ids. The only module that knows the tokenizers library, in both its 0.23 and 1.0 forms."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw

from kvrouter.blocks import pack
from kvrouter.prompt.files import ModelFiles, token_text

_split = msgspec.json.Decoder(dict[str, Raw]).decode

# The model types for which transformers believes a tokenizer_class of GPT2Tokenizer.
_GPT2_TYPES = ("llama", "gpt2", "gptj", "gpt_neo", "opt", "phi", "starcoder2", "codegen", "dbrx", "jais2")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

MIN_PACKED_CHARS = 1000
# Few pieces merge with both of these.
_ANCHORS = ("\n", "0")


def as_error(error: BaseException) -> BaseException:
    """A Rust panic arrives as a BaseException, in a class that cannot be imported."""
    if type(error).__name__ == "PanicException":
        return RuntimeError("a tokenizing library panicked")
    return error


class Tokenizer:
    """Safe to share between threads. The GIL is released while it encodes."""

    def __init__(self, files: ModelFiles) -> None:
        try:
            self._load(files)
        except BaseException as error:
            raise as_error(error) from None

    def _load(self, files: ModelFiles) -> None:
        import tokenizers

        library: Any = tokenizers
        spec = _split((files.folder / "tokenizer.json").read_bytes())
        # Truncation and padding saved in the file are left over from training: vLLM applies neither.
        edited = {**spec, **_rebuilt_stages(files), "truncation": None, "padding": None}
        loaded = library.Tokenizer.from_str(msgspec.json.encode(edited).decode())
        in_spec = msgspec.json.decode(spec.get("added_tokens", b"[]"))
        added = _added_tokens(files, in_spec)
        new_tokens = []
        for token in added:
            flags = {flag: token[flag] for flag in _FLAGS if flag in token}
            new_tokens.append(library.AddedToken(token["content"], **flags))
        loaded.add_tokens(new_tokens)
        self._added = {token["content"]: token for token in in_spec + added}
        self.compiled = hasattr(loaded, "compile")
        if self.compiled:
            import numpy

            self._from_dlpack = numpy.from_dlpack
            library.set_max_threads(1)  # the router's own threads set how many cores tokenizing may take
            loaded = loaded.compile()
        self._loaded = loaded

    def encode(self, text: str, special: bool) -> list[int]:
        return memoryview(self.pack(text, special)).cast("I").tolist()

    def pack(self, text: str, special: bool) -> bytes:
        """`special` adds the tokens that the model puts around a sequence, such as BOS."""
        try:
            if not self.compiled:  # 0.23 holds the GIL in encode(), and releases it for a batch
                return pack(self._loaded.encode_batch_fast([text], add_special_tokens=special)[0].ids)
            encoding = self._loaded.encode(text, add_special_tokens=special)
        except BaseException as error:
            raise as_error(error) from None
        if len(text) < MIN_PACKED_CHARS:
            return pack(encoding.ids)
        # Doing without a list, which is built under the GIL, saves over 20% of the benchmark's new 8k prompt.
        return self._from_dlpack(encoding.ids_dlpack).astype("uint32", copy=False).tobytes()

    def mark_in(self, text: str) -> str | None:
        """The commonest added token in the text, of those before which any text can be cut."""
        marks = [mark for mark in self._added if mark in text and self._can_cut_before(mark)]
        return max(marks, key=text.count, default=None)

    def _can_cut_before(self, mark: str) -> bool:
        token = self._added[mark]
        normalized = token.get("normalized", not token.get("special"))
        depends_on_text_before = token.get("lstrip") or token.get("single_word") or normalized
        if depends_on_text_before:
            return False
        # Nor may another token, or a second of its own kind, take some of its characters.
        beginnings = tuple(mark[:size] for size in range(1, len(mark)))
        for other in self._added:
            contains_it = mark in other and other != mark
            if contains_it or other.endswith(beginnings):
                return False
        return True

    def encode_pieces(self, pieces: Iterable[str]) -> list[int]:
        """The ids behind a stream's events, one by one: a model may cut its text otherwise than we would."""
        anchors = [(anchor, self.encode(anchor, False)) for anchor in _ANCHORS]

        @cache
        def encode(piece: str) -> list[int]:
            # Behind other text, a piece gets no space put in front of it.
            fits = []
            for anchor, anchor_ids in anchors:
                ids = self.encode(anchor + piece, False)
                if ids[: len(anchor_ids)] == anchor_ids:
                    fits.append(ids[len(anchor_ids) :])
            if not fits:
                return self.encode(piece, False)
            return min(fits, key=len)

        return [token for piece in pieces for token in encode(piece)]

    def frame(self) -> tuple[int, int]:
        """How many tokens `special` adds before a sequence, and how many after."""
        bare = self.encode("a", False)
        framed = self.encode("a", True)
        before = framed.index(bare[0])
        return before, len(framed) - len(bare) - before


def _rebuilt_stages(files: ModelFiles) -> dict[str, object]:
    """transformers 5 builds some tokenizer classes afresh, and these two then differ from their files."""
    config = files.tokenizer_config
    model_type = files.model_config.get("model_type", "llama")
    name = (config.get("tokenizer_class") or "").removesuffix("Fast")
    prefix_space = config.get("add_prefix_space")
    if name == "GPT2Tokenizer" and model_type in _GPT2_TYPES:
        stage = {"type": "ByteLevel", "add_prefix_space": bool(prefix_space), "trim_offsets": True}
    elif name == "LlamaTokenizer" and model_type == "llama" and "deepseek" not in files.location.lower():
        if prefix_space is False:
            scheme = "never"
        elif config.get("legacy"):
            scheme = "always"
        else:
            scheme = "first"
        stage = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    else:
        return {}
    return {"normalizer": None, "pre_tokenizer": stage}


def _added_tokens(files: ModelFiles, in_spec: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tokens that tokenizer_config.json adds to tokenizer.json or changes in it, in order of id."""
    config = files.tokenizer_config
    by_id = config.get("added_tokens_decoder") or {}
    tokens = [by_id[key] for key in sorted(by_id, key=int)]
    known = {token["content"] for token in tokens + in_spec}
    texts: list[str | None] = list(files.special_tokens().values())
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    if isinstance(extra, list):
        texts += [token_text(token) for token in extra]
    return tokens + [{"content": text, "special": True} for text in texts if text and text not in known]
