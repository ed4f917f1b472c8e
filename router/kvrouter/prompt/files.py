"""A model's tokenizer files, from a folder or the hub, read the way transformers reads them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvrouter.vllm.rendering.templates import ModelTemplates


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
        config = self.tokenizer_config
        named = {name: token for name, token in config.items() if name.endswith("_token")}
        extra = config.get("extra_special_tokens")
        if isinstance(extra, dict):
            named |= extra
        texts = {name: token_text(token) for name, token in named.items()}
        return {name: text for name, text in texts.items() if text is not None}

    def templates(self) -> ModelTemplates:
        return ModelTemplates(
            config=self.model_config,
            named=self._template_files() or self._templates_in_config(),
            of_processor=self._json("chat_template.json").get("chat_template"),
            has_mistral_params=(self.folder / "params.json").exists(),
        )

    def answer_limit(self) -> int | None:
        limit = self._json("generation_config.json").get("max_new_tokens")
        if type(limit) is int:
            return limit
        return None

    def _template_files(self) -> dict[str, str]:
        named = {path.stem: _text(path) for path in self.folder.glob("additional_chat_templates/*.jinja")}
        default = self.folder / "chat_template.jinja"
        if default.exists():
            named["default"] = _text(default)
        return named

    def _templates_in_config(self) -> dict[str, str]:
        given = self.tokenizer_config.get("chat_template") or {}
        if isinstance(given, str):
            return {"default": given}
        if isinstance(given, list):
            return {entry["name"]: entry["template"] for entry in given}
        return dict(given)

    def _json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        if not path.exists():
            return {}
        return dict(json.loads(_text(path)))


def token_text(token: object) -> str | None:
    """A config gives a token as its text, or as an object with its flags."""
    if isinstance(token, dict):
        token = token.get("content")
    if isinstance(token, str):
        return token
    return None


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
