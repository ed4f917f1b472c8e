"""Puts a question of the router's own to any one of a model's workers."""

import random

from kvrouter.fleet.pages import UNANSWERED, ErrorStatus, TooLarge
from kvrouter.fleet.registry import Registry
from kvrouter.fleet.servers import Servers
from kvrouter.http.errors import UpstreamError

# About two million token ids.
MAX_ANSWER_BYTES = 16 << 20


async def ask_any_worker(servers: Servers, registry: Registry, model: str, path: str, body: bytes) -> bytes:
    """The reply's body, also if the worker finds fault with the question. Raises UpstreamError."""
    if model not in registry.models:
        raise UpstreamError("no worker serves the model")
    # A worker lists its models a moment before it takes requests.
    workers = registry.models[model].workers or registry.models[model].listed_by
    pages = servers.monitors[random.choice(workers).entry.url].pages
    pieces: list[bytes] = []
    try:
        await pages.post(path, b"", body, pieces.append, limit=MAX_ANSWER_BYTES)
    except ErrorStatus as error:
        if error.status >= 500 and error.status != 501:
            raise
    except (*UNANSWERED, TooLarge) as error:
        raise UpstreamError(type(error).__name__) from None
    return b"".join(pieces)
