"""Finds policies and connectors by name. The built-in ones register through entry points like any others."""

from importlib.metadata import entry_points
from typing import TypeVar

from kvrouter.errors import InputError

T = TypeVar("T")


def load_plugin(group: str, name: str, base: type[T]) -> type[T]:
    """Raises InputError."""
    known, kind = entry_points(group=f"kvrouter.{group}"), base.__name__.lower()
    if name not in known.names:
        raise InputError(f"unknown {kind} {name!r}; choose from {', '.join(sorted(known.names))}")
    found = known[name].load()
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{kind} {name!r} is not a subclass of kvrouter.{base.__name__}")
    return found
