"""Keeps an endpoint's key out of all that is shown."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from kvrouter.errors import InputError

HOW_TO_GIVE = "give a key with --api-key, or name its variable, as in --api-key-env OPENAI_API_KEY"


def without_key(text: str, key: str | None) -> str:
    """Servers repeat a key in their errors, as it is or inside a JSON string."""
    if not key:
        return text
    in_json = json.dumps(key)[1:-1]
    for spelling in (in_json.replace("/", "\\/"), in_json, key):
        text = text.replace(spelling, "***")
    return text


@contextmanager
def key_kept_out_of_errors(key: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(without_key(str(error), key)) from None
