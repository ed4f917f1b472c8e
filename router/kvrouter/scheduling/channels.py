"""How load reports travel: over Redis, or without one, between the processes of one router."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Protocol

import zmq
import zmq.asyncio
from redis.asyncio.client import PubSub
from redis.exceptions import NoPermissionError

from kvrouter.index.redis_client import TIMEOUT_SECONDS, RedisClient
from kvrouter.index.redis_link import RedisLink


class Channel(Protocol):
    """`speak` and `listen` run until they fail."""

    def sources(self) -> frozenset[str]:
        """The digests that name this replica's fleet."""

    def explain(self, error: Exception) -> str: ...

    async def speak(self, messages: AsyncIterator[bytes]) -> None: ...

    async def listen(self, take: Callable[[bytes], None]) -> None: ...


class RedisChannel:
    """Both of its connections move whenever the link renews its own."""

    def __init__(self, link: RedisLink) -> None:
        self._link = link

    def sources(self) -> frozenset[str]:
        return self._link.sources

    def explain(self, error: Exception) -> str:
        channel = self._link.channel
        problem = f"the channel {channel} cannot be used: {self._link.explain(error)}"
        if isinstance(error, NoPermissionError):
            return f"{problem} (its user needs the ACL rules &{channel} +@pubsub)"
        return problem

    async def speak(self, messages: AsyncIterator[bytes]) -> None:
        while True:
            client = self._link.client
            async with await client.any_node() as redis:
                while client is self._link.client:
                    await redis.publish(self._link.channel, await anext(messages))

    async def listen(self, take: Callable[[bytes], None]) -> None:
        client = self._link.client
        async with AsyncExitStack() as held:
            subscription = await self._subscribe(client, held)
            repeats: list[bytes] = []
            while True:
                message = await _receive(subscription)
                if message in repeats:
                    repeats.remove(message)
                elif message is not None:
                    repeats.clear()
                    take(message)
                if client is not self._link.client:
                    # The subscriptions overlap, so that no report falls between them.
                    client = self._link.client
                    async with held.pop_all():
                        old = subscription
                        subscription = await self._subscribe(client, held)
                        repeats = await _drain(old, take)

    async def check(self) -> None:
        """Send an empty message, which replicas ignore. Raises one of FAILURES if nothing comes back."""
        client = self._link.client
        async with AsyncExitStack() as held, await client.any_node() as redis:
            subscription = await self._subscribe(client, held)
            await redis.publish(self._link.channel, b"")
            await _receive(subscription)

    async def _subscribe(self, client: RedisClient, held: AsyncExitStack) -> PubSub:
        redis = await held.enter_async_context(await client.any_node())
        subscription: PubSub = await held.enter_async_context(redis.pubsub())
        await subscription.subscribe(self._link.channel)
        await _receive(subscription)  # the confirmation
        return subscription


async def _receive(subscription: PubSub) -> bytes | None:
    """None for a confirmation. It always suspends: streams must not wait for a backlog of reports."""
    await asyncio.sleep(0)
    message = await subscription.get_message(timeout=TIMEOUT_SECONDS)
    if message is None:
        # This replica hears its own heartbeat, so silence means that the connection is dead.
        raise TimeoutError
    if message["type"] != "message":
        return None
    return bytes(message["data"])


async def _drain(subscription: PubSub, take: Callable[[bytes], None]) -> list[bytes]:
    """End a subscription, and take the messages that were still on their way. Returns them."""
    taken = []
    await subscription.unsubscribe()
    while (message := await _receive(subscription)) is not None:
        take(message)
        taken.append(message)
    return taken


class LocalChannel:
    def __init__(self, own_path: str, other_paths: Sequence[str]) -> None:
        self._own_path = own_path
        self._other_paths = other_paths

    def sources(self) -> frozenset[str]:
        return frozenset(["one router"])

    def explain(self, error: Exception) -> str:
        return f"the processes cannot reach one another: {error}"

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
