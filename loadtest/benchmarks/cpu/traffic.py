"""The benchmark's requests, and a client that costs next to nothing."""

import asyncio
import random
import ssl
import time
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import count

import msgspec

from kvrouter.http.upstream import Pool

# Of Python's manual, which is the prompts' text: prose and code, as agents send.
CHARS_PER_TOKEN = 4.1

_numbers = count()
_rng = random.Random(0)


@cache
def _manual() -> str:
    from pydoc_data.topics import topics

    return "".join(topics.values()) * 3


def text(tokens: int) -> str:
    """Unlike any other from its first word."""
    size = int(tokens * CHARS_PER_TOKEN)
    start = _rng.randrange(len(_manual()) - size)
    return f"{next(_numbers)}. {_manual()[start : start + size]}"


def chat(*contents: str, chunks: int = 0) -> bytes:
    """With `chunks`, the answer is a stream of so many."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(contents)]
    messages.insert(0, {"role": "system", "content": "You are a helpful assistant."})
    return msgspec.json.encode(
        {"model": "m", "max_tokens": chunks or 300, "stream": chunks > 0, "messages": messages}
    )


def small_chat(chunks: int = 0) -> bytes:
    return chat(f"Question {next(_numbers)}: what is the capital of France, and why?", chunks=chunks)


def conversation() -> Iterator[bytes]:
    """It begins with 7,500 tokens in 15 messages, and each turn adds 100."""
    contents = [text(500) for _ in range(15)]
    while True:
        yield chat(*contents)
        contents += text(50), text(50)


def token_ids(tokens: int) -> bytes:
    return msgspec.json.encode({"model": "m", "prompt": _rng.choices(range(40_000), k=tokens)})


class Client:
    def __init__(self, url: str) -> None:
        self._url = url
        self._pool = Pool(url, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))

    def close(self) -> None:
        for connection in list(self._pool.connections):
            connection.close()

    async def send(self, body: bytes, key: str = "", times: list[float] | None = None) -> list[float]:
        """When it was sent, and when each part of its answer came. Raises if that is not whole.

        A list that is given as `times` grows while the answer comes.
        """
        path = b"/v1/chat/completions" if b'"messages"' in body[:100] else b"/v1/completions"
        reply = await self._pool.acquire()
        last = b""
        headers = b"content-type: application/json\r\n"
        if key:
            headers += f"authorization: Bearer {key}\r\n".encode()
        if times is None:
            times = []
        times.append(time.perf_counter())
        reply.send(b"POST", path, headers, body)
        while True:
            await reply.readable()
            times.append(time.perf_counter())
            last = last[-20:] + reply.take()
            if reply.done:
                break
        if reply.status != 200 or not (b"[DONE]" in last or b'"usage"' in last):
            raise RuntimeError(f"{self._url} answered {reply.status}: {last[-200:]!r}")
        reply.release()
        return times

    async def send_all(self, bodies: Iterable[bytes], connections: int) -> list[list[float]]:
        left = iter(bodies)
        times = []

        async def one_by_one() -> None:
            for body in left:
                times.append(await self.send(body))

        await asyncio.gather(*(one_by_one() for _ in range(connections)))
        return times
