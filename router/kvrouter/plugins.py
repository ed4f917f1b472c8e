"""Finds policies and connectors. The built-in ones register through entry points like any others."""

import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import msgspec

from kvrouter.errors import InputError
from kvrouter.scheduling.contract import Policy
from kvrouter.vllm.connectors import Connector

T = TypeVar("T")


def load_connector(name: str) -> Connector:
    """Raises InputError."""
    return _find("kvrouter.connectors", name, Connector)()


def load_policy(name: str, options: Iterable[str] = ()) -> Policy:
    """`options` are KEY=VALUE, for its constructor. Raises InputError."""
    kind = find_policy(name)
    if kind.choose is Policy.choose and kind.schedule is Policy.schedule:
        raise InputError(f"the policy {name} has neither a choose() nor a schedule()")
    declared = policy_options(kind)
    values = {}
    for option in options:
        key, text = split_option(option)
        if key not in declared:
            raise InputError(
                f"the policy {name} has no option {key!r}; it has {', '.join(declared) or 'none'}"
            )
        try:
            values[key] = msgspec.convert(text, declared[key].annotation, strict=False)
        except (msgspec.ValidationError, TypeError) as error:
            raise InputError(f"the option {key} of {name}: {error}") from None
    try:
        return kind(**values)
    except Exception as error:
        raise InputError(f"the policy {name} cannot start: {error}") from None


def find_policy(name: str) -> type[Policy]:
    """Raises InputError."""
    return _find("kvrouter.policies", name, Policy)


def split_option(option: str) -> tuple[str, str]:
    key, equals, text = option.partition("=")
    if not equals:
        raise InputError(f"{option!r} is not an option; write it like KEY=VALUE")
    return key.replace("-", "_"), text


def policy_options(kind: type[Policy]) -> dict[str, inspect.Parameter]:
    """Its constructor's parameters. One with no annotation has the type of its default."""
    hints = {}
    with suppress(NameError):  # of a type that is imported only for type checkers
        hints = get_type_hints(kind.__init__)
    options = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        implied: type = str
        if parameter.default not in (parameter.empty, None):
            implied = type(parameter.default)
        options[name] = parameter.replace(annotation=hints.get(name, implied))
    return options


def _find(group: str, name: str, base: type[T]) -> type[T]:
    known = entry_points(group=group)
    kind = base.__name__.lower()
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py") and name not in known.names:
        raise InputError(
            f"unknown {kind} {name!r}; choose from {', '.join(sorted(known.names))}, or give FILE.py:CLASS"
        )
    try:
        found = _import_file(Path(file).resolve()).get(attribute) if file else known[name].load()
    except Exception as error:
        raise InputError(f"the {kind} {name} cannot be loaded: {type(error).__name__}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{name} is not a subclass of kvrouter.{base.__name__}")
    return found


@cache
def _import_file(path: Path) -> dict[str, Any]:
    spec = spec_from_file_location(f"kvrouter_file_{path.stem}", path)
    assert spec and spec.loader
    module = module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return vars(module)
