"""Made-up words for generated traffic, and a tokenizer in which each is one token."""

import json
from itertools import product
from pathlib import Path

import numpy as np

from kvrouter_loadtest.workloads.workload import WORD_IDS

_SYLLABLES = ["".join(letters) for letters in product("bdfghjklmnprstvz", "aeio")]
WORDS = {id_: "".join(pair) for id_, pair in zip(WORD_IDS, product(_SYLLABLES, repeat=2), strict=True)}
_SPACED_WORDS = np.array([f" {word}".encode() for word in WORDS.values()])

_SPECIAL = ["<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def to_text(tokens: bytes) -> str:
    """Packed word ids as text."""
    return _SPACED_WORDS.take(np.frombuffer(tokens, np.uint32) - WORD_IDS.start).tobytes()[1:].decode()


def write_tokenizer(folder: Path) -> None:
    """A Hugging Face tokenizer folder. Whitespace only separates; an unknown word is one token a byte."""
    tokens = [*_SPECIAL, "system", "user", "assistant", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [f"<unused{id_}>" for id_ in range(len(tokens), WORD_IDS.start)]
    tokens += WORDS.values()
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id_, "content": token, **flags} for id_, token in enumerate(_SPECIAL)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        # Load tools make prompts by decoding ids. Spaces around the words keep the number of tokens.
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"Regex": "^(?=[a-z])|(?<=[a-z])$"}, "content": " "},
                {"type": "ByteFallback"},
            ],
        },
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "ignore_merges": True,
            "vocab": {token: id_ for id_, token in enumerate(tokens)},
            "merges": [],
        },
    }
    config = {"chat_template": _CHAT_TEMPLATE, "eos_token": "<|im_end|>"}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
