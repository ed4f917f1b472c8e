"""The key for an endpoint. None is sent unless a flag asks for it, and none is ever shown."""

import argparse
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from kvrouter.errors import InputError

HOW_TO_GIVE = "give a key with --api-key, or name its variable, as in --api-key-env OPENAI_API_KEY"


def add_api_key_options(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--api-key", metavar="KEY", help="default: none is sent")
    source.add_argument(
        "--api-key-env", metavar="NAME", help="send the key in this variable, such as OPENAI_API_KEY"
    )


def api_key_from(args: argparse.Namespace) -> str | None:
    """Raises InputError."""
    key: str = args.api_key or ""
    if args.api_key_env is not None:
        key = os.environ.get(args.api_key_env, "")
        if not key.strip():
            # The name is not repeated: it may be the key itself, given by mistake.
            raise InputError("the variable that --api-key-env names is empty or not set")
    key = key.strip()
    if not re.fullmatch(r"[ -~]*", key):
        raise InputError("the API key has characters that a header cannot carry")
    return key or None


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
