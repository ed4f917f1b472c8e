"""The doctor's own requests to a server."""

from typing import NamedTuple

from kvrouter.fleet.monitor import Monitor
from kvrouter.fleet.pages import UNANSWERED, TooLarge

REQUEST_SECONDS = 120


class Reply(NamedTuple):
    succeeded: bool
    body: bytes  # an error's too


async def post(monitor: Monitor, path: str, body: bytes, headers: bytes = b"") -> Reply:
    reply = bytearray()
    try:
        await monitor.pages.post(path, headers, body, reply.extend, REQUEST_SECONDS)
    except (*UNANSWERED, TooLarge):
        return Reply(False, bytes(reply))
    return Reply(True, bytes(reply))
