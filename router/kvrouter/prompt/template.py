"""Chat templates, rendered as transformers renders them. Importing this module imports jinja2."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvrouter.prompt import loops
from kvrouter.vllm.content_format import loops_over_content

# Indenting multiplies JSON's size by its depth, and a client chooses the depth of its tool schemas.
MAX_INDENTED_DEPTH = 32

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Generation(Extension):
    """{% generation %} marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Templates come from a model hub, so they run in Jinja's sandbox."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        # The same answer as Jinja's for `message.role`, without its raising AttributeError on the way.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if indent and _too_deep(value):
        raise TemplateError("too deep to indent")
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_INDENTED_DEPTH):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return False
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return True


class Template:
    def __init__(self, text: str) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        sandbox.filters |= {"tojson": _tojson, loops.FILTER: loops.numbered}
        sandbox.globals["raise_exception"] = _raise_exception
        sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._globals = dict(sandbox.globals)
        tree = sandbox.parse(text)
        self.wants_parts = loops_over_content(tree)  # before its loops are rewritten
        self._template = sandbox.from_string(loops.with_counters(tree))
        self.knows_developer = '"developer"' in text or "'developer'" in text

    def render(self, variables: Mapping[str, object]) -> str:
        template = self._template
        # Jinja's own way to a context goes through a ChainMap, and takes several times as long.
        context = Context(template.environment, {**variables, **self._globals}, None, template.blocks)
        return "".join(template.root_render_func(context))
