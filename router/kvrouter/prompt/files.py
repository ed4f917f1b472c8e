"""A model's tokenizer files, from a folder or the hub, read the way transformers and vLLM read them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# vLLM builds the chat prompts of these architectures in Python, and ignores any template.
_OWN_FORMATS = ("GptOss", "DeepseekV32", "DeepseekV4", "KimiK3", "MoonshotKimia", "Inkling", "HYV4VL")
_MISTRAL_TYPES = ("mistral", "mixtral", "ministral", "pixtral", "voxtral")


@dataclass(frozen=True)
class TokenizerSource:
    """Where a model's tokenizer is, and the template settings that its workers were started with."""

    location: str  # a folder or a hub id
    chat_template: str | None = None  # the template's text
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)
    revision: str | None = None  # of a hub id: a branch, a tag or a commit


class ModelFiles:
    def __init__(self, source: TokenizerSource) -> None:
        self.location = source.location
        self.folder, self.hub_problem = _find(source)
        self.model_config = self._json("config.json")
        self.tokenizer_config = self._json("tokenizer_config.json")
        if "added_tokens_decoder" not in self.tokenizer_config:  # the older layout
            self.tokenizer_config |= self._json("special_tokens_map.json")

    def special_tokens(self) -> dict[str, str]:
        """The tokens that templates know by name, such as bos_token."""
        config, extra = self.tokenizer_config, self.tokenizer_config.get("extra_special_tokens")
        named = {name: token for name, token in config.items() if name.endswith("_token")}
        named |= extra if isinstance(extra, dict) else {}
        named = {name: t.get("content") if isinstance(t, dict) else t for name, t in named.items()}
        return {name: token for name, token in named.items() if isinstance(token, str)}

    def templates(self) -> tuple[str | None, str | None]:
        """The chat template for requests without tools, and the one for requests with them."""
        named = {path.stem: _text(path) for path in self.folder.glob("additional_chat_templates/*.jinja")}
        if (path := self.folder / "chat_template.jinja").exists():
            named["default"] = _text(path)
        if not named:
            given = self.tokenizer_config.get("chat_template") or {}
            if isinstance(given, list):
                given = {entry["name"]: entry["template"] for entry in given}
            named = {"default": given} if isinstance(given, str) else given
        # A multimodal processor has a template of its own, which vLLM uses only when there are no tools.
        default = named.get("default")
        return self._json("chat_template.json").get("chat_template", default), named.get("tool_use", default)

    def answer_limit(self) -> int | None:
        limit = self._json("generation_config.json").get("max_new_tokens")
        return limit if type(limit) is int else None

    def own_chat_format(self) -> bool:
        return any(name.startswith(_OWN_FORMATS) for name in self.model_config.get("architectures") or ())

    def mistral_format(self) -> bool:
        """vLLM uses Mistral's own tokenizer beside Mistral's own weights, which come with params.json."""
        model_type = self.model_config.get("model_type", "mistral")
        return model_type.startswith(_MISTRAL_TYPES) and (self.folder / "params.json").exists()

    def _json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return dict(json.loads(_text(path))) if path.exists() else {}


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _find(source: TokenizerSource) -> tuple[Path, str]:
    """The folder, and if the cache stands in for the hub, why."""
    location = source.location
    if Path(location).is_dir():
        return Path(location), ""
    if location.startswith(("/", ".", "~")) or location.count("/") > 1:
        raise FileNotFoundError(f"{location} is not a folder on the router's machine")

    from kvrouter.prompt import hub

    try:
        return hub.download(location, source.revision), ""
    except hub.HubError as error:
        if folder := hub.cached(location, source.revision, error.needed):
            return folder, str(error)
        raise
