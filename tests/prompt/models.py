"""A tiny model folder. Its tokenizer gives each byte its own value as an id, so tests can spell ids out."""

import json

from kvrouter.prompt.encoder import load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter.protocols.body import Body

BOS, START, END = 256, 257, 258

STRING_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)
# As Qwen's: it trims the reasoning, and opens it in the generation prompt.
THINKING_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
    "{% if m.role == 'assistant' %}"
    "{{ '<think>\n' + (m.reasoning or '').strip('\n') + '\n</think>\n\n' + m.content.lstrip('\n') }}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}"
    "{% if enable_thinking is false %}{{ '\n</think>\n\n' }}{% endif %}{% endif %}"
)


def _byte_vocabulary():
    """Byte-level BPE spells unprintable bytes with the characters from U+0100 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte if byte in printable else 256 + others.index(byte)): byte for byte in range(256)}


def added_token(content):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"content": content, "special": True, **flags}


def write_model(folder, spec=None, merges=(), **config):
    """Writes the files and returns the folder's name. `spec` and `config` override the files' fields."""
    vocabulary = _byte_vocabulary() | {"<s>": BOS, "<|start|>": START, "<|end|>": END}
    vocabulary |= {left + right: END + 1 + number for number, (left, right) in enumerate(merges)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[t], **added_token(t)} for t in ("<s>", "<|start|>", "<|end|>")],
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": list(merges)},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | (spec or {})))
    config = {"bos_token": "<s>", "chat_template": STRING_TEMPLATE, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def encoder_for(folder, template=None, defaults=None, **config):
    return load_encoder(TokenizerSource(write_model(folder, **config), template, defaults or {}))


def write_gpt_oss(folder, **config):
    """Its chats' vocabulary comes with the Harmony library."""
    name = write_model(folder, **config)
    (folder / "config.json").write_text('{"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}')
    return name


def body(fields):
    return Body(json.dumps(fields).encode())


def spelled(prompt):
    """The exact tokens as text."""
    names = {BOS: b"<s>", START: b"<|start|>", END: b"<|end|>"}
    return b"".join(names.get(each) or bytes([each]) for each in prompt.token_ids(prompt.exact)).decode()
