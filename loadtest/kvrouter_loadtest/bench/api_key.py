"""Keeps an endpoint's key out of all that is shown."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from kvrouter.errors import InputError


def key_advice(key: str | None) -> str:
    """For a user who was not let in."""
    if key:
        return "the API key was refused"
    return "give a key with --api-key, or name its variable, as in --api-key-env OPENAI_API_KEY"


def without_key(text: str, key: str | None) -> str:
    """Servers repeat a key in their errors, as it is or inside a JSON string."""
    if not key:
        return text
    in_json = json.dumps(key)[1:-1]
    for spelling in (in_json.replace("/", "\\/"), in_json, key):
        text = text.replace(spelling, "***")
    return text


def printable(text: str, key: str | None) -> str:
    """A server's reason, as one short line of ASCII."""
    return re.sub(r"[^!-~]+", " ", without_key(text, key))[:400]


@contextmanager
def key_kept_out_of_errors(key: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(without_key(str(error), key)) from None
