"""The flags that give an endpoint's key. None is sent unless a flag asks for it."""

import argparse
import os
import re

from kvrouter.errors import InputError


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
