"""How load reports travel: over Redis, or without one, between the processes of one router."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

import zmq
import zmq.asyncio

from kvrouter.index.redis_link import TIMEOUT_SECONDS, RedisLink


class Channel(Protocol):
    """Both run until they fail."""

    async def speak(self, messages: AsyncIterator[bytes]) -> None: ...

    async def listen(self, take: Callable[[bytes], None]) -> None: ...


class RedisChannel:
    def __init__(self, link: RedisLink) -> None:
        self._link = link

    async def speak(self, messages: AsyncIterator[bytes]) -> None:
        async with await self._link.any_node() as redis:
            async for message in messages:
                await redis.publish(self._link.channel, message)

    async def listen(self, take: Callable[[bytes], None]) -> None:
        async with await self._link.any_node() as redis, redis.pubsub() as channel:
            await channel.subscribe(self._link.channel)
            # This replica hears its own heartbeat, so silence means that the connection is dead.
            while message := await channel.get_message(timeout=TIMEOUT_SECONDS):
                if message["type"] == "message":
                    take(message["data"])
                await asyncio.sleep(0)
        raise TimeoutError


class LocalChannel:
    def __init__(self, own_path: str, other_paths: Sequence[str]) -> None:
        self._own_path, self._other_paths = own_path, other_paths

    async def speak(self, messages: AsyncIterator[bytes]) -> None:
        with zmq.Context[zmq.Socket[bytes]].instance().socket(zmq.PUB) as socket:
            socket.linger = 0
            socket.bind(f"ipc://{self._own_path}")
            async for message in messages:
                socket.send(message)

    async def listen(self, take: Callable[[bytes], None]) -> None:
        with zmq.asyncio.Context.instance().socket(zmq.SUB) as socket:
            socket.linger = 0
            socket.subscribe(b"")
            for path in self._other_paths:
                socket.connect(f"ipc://{path}")
            while True:
                take(await socket.recv())
                await asyncio.sleep(0)
