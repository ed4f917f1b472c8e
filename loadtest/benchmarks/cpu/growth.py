"""What changes of fleet and config, and large inputs, cost at one size and at ten times that."""

import asyncio
import random
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import msgspec
import zmq
import zmq.asyncio

from benchmarks.cpu.canned import BLOCK_SIZE, CannedServer, reply
from benchmarks.cpu.checkout import THIS_CHECKOUT
from benchmarks.cpu.stalls import POLL_SECONDS, Stall, get, streaming_router, until
from benchmarks.cpu.traffic import small_chat
from kvrouter_loadtest.reports.parts import Table

SCALES = (1, 10)
# At scale 1.
WORKERS = 10
KEYS = 1000
BATCH_BLOCKS = 50_000
PAGE_BYTES = 1_400_000
ADAPTERS = 1000
REQUESTS = 2000
CONNECTIONS = 8
STEADY_SECONDS = 4

_Rows = AsyncIterator[tuple[str, str, Stall]]  # what happens, at what size, and its cost


def _listing(adapters: int, now: int) -> bytes:
    """As vLLM writes it, with a new time and new ids in every answer."""
    flags = "create_engine", "sampling", "logprobs", "search_indices", "view", "fine_tuning"
    rights = {"object": "model_permission", "created": now, **{f"allow_{flag}": True for flag in flags}}
    names = [("base", None), *((f"adapter-{number}", "base") for number in range(adapters))]
    entries = [
        {"id": name, "object": "model", "created": now, "owned_by": "vllm", "root": f"/no/{name}"}
        | {"parent": parent, "permission": [{"id": f"modelperm-{secrets.token_hex(16)}", **rights}]}
        for name, parent in names
    ]
    return reply({"object": "list", "data": entries})


class _AdapterServer(CannedServer):
    def __init__(self, listings: Sequence[bytes]) -> None:
        super().__init__([], 1000)
        self.listings = listings

    def page(self, path: bytes) -> bytes:
        self.pages[b"/v1/models"] = self.listings[self.asked[b"/v1/models"] % len(self.listings)]
        return super().page(path)


async def _asked(servers: Sequence[CannedServer], path: bytes, times: int) -> None:
    targets = [(server, server.asked[path] + times) for server in servers]
    await until(lambda: all(server.asked[path] >= target for server, target in targets))


async def _taken_in(servers: Sequence[CannedServer]) -> None:
    """Seen from the workers, since asking the router would add to its work."""
    await _asked(servers, b"/v1/models", 1)
    await _asked(servers, b"/metrics", 2)


async def _fleet(checkout: Path, scale: int) -> _Rows:
    count = WORKERS * scale
    size = f"{count} workers"
    before = [_listing(ADAPTERS, now) for now in range(2)]
    after = [_listing(ADAPTERS + 1, now) for now in range(2)]
    *fleet, newcomer = servers = [_AdapterServer(before) for _ in range(count + 1)]
    newcomer.listings = after
    async with AsyncExitStack() as stack:
        for server in servers:
            await server.start()
            stack.push_async_callback(server.stop)
        router = await stack.enter_async_context(streaming_router())
        router.configure([])
        await router.start(checkout)

        async def join(joining: Sequence[CannedServer], wanted: Sequence[CannedServer]) -> None:
            router.configure([server.url for server in wanted])
            await _taken_in(joining)

        async def add_adapter() -> None:
            for server in fleet:
                server.listings = after
            await _taken_in(fleet)

        async def go_down_and_up() -> None:
            failing = fleet[: count // 2]
            for server in failing:
                server.pages[b"/health"] = reply(b"", b"503 Service Unavailable")
            await _asked(failing, b"/health", 2)
            for server in failing:
                server.pages[b"/health"] = reply(b"")
            await _taken_in(failing)

        async def leave() -> None:
            router.configure([])
            await asyncio.sleep(STEADY_SECONDS)

        async def list_models() -> None:
            _, page = await get(router.url, "/v1/models", "")
            if f'"adapter-{ADAPTERS}"'.encode() not in page:
                raise RuntimeError("the router does not list the new adapter")

        yield "The whole fleet joins", size, await router.measure(partial(join, fleet, fleet))
        yield "Nothing changes", size, await router.measure(partial(asyncio.sleep, STEADY_SECONDS))
        yield "An adapter is added to all", size, await router.measure(add_adapter)
        yield "Half go down, and come up", size, await router.measure(go_down_and_up)
        yield "A reload adds a worker", size, await router.measure(partial(join, [newcomer], servers))
        yield "A client gets /v1/models", size, await router.measure(list_models)
        for path in ("/metrics", "/status"):
            yield f"An operator gets {path}", size, await router.measure(partial(router.page, path))
        listed = [len(worker["models"]) for worker in await router.workers()]
        if listed != [1] + [ADAPTERS + 2] * len(servers):
            raise RuntimeError("the router did not follow the fleet")
        yield "A reload removes all", size, await router.measure(leave)


async def _keys(checkout: Path, scale: int) -> _Rows:
    *keys, new_key = all_keys = [f"sk-{secrets.token_hex(16)}" for _ in range(KEYS * scale + 1)]
    size = f"{len(keys):,} tenants"
    lines = ["client_keys:\n", *(f"- {{key: {key}, tenant: t{n}}}\n" for n, key in enumerate(all_keys))]
    async with streaming_router() as router:
        router.configure([], "".join(lines[:-1]))
        await router.start(checkout, keys[0])

        async def add_key() -> None:
            router.configure([], "".join(lines))
            while (await get(router.url, "/v1/models", new_key))[0] != 200:
                await asyncio.sleep(POLL_SECONDS)

        async def send(seed: int) -> None:
            for key in random.Random(seed).choices(keys, k=REQUESTS // CONNECTIONS):
                await router.process.client.send(small_chat(), key)

        async def send_all() -> None:
            await asyncio.gather(*map(send, range(CONNECTIONS)))

        yield "A reload adds a key", size, await router.measure(add_key)
        yield f"{REQUESTS:,} requests", size, await router.measure(send_all)


def _batch(blocks: int) -> bytes:
    rng = random.Random(0)
    event = {
        "type": "BlockStored",
        "block_hashes": [rng.getrandbits(64) for _ in range(blocks)],
        "token_ids": rng.choices(range(128_000), k=1000 * BLOCK_SIZE) * (blocks // 1000),
        "block_size": BLOCK_SIZE,
        "extra_keys": [None] * blocks,
    }
    return msgspec.msgpack.encode([1.0, [event], 0])


def _old_adapter_series(size: int) -> bytes:
    """vLLM keeps one for each set of adapters that it has ever run."""
    line = b'vllm:lora_requests_info{max_lora="8",running_lora_adapters="%b",waiting_lora_adapters=""} %09d\n'
    names = b",".join([b"adapter-%07d"] * 7)
    series = (line % (names % tuple(range(n, n + 7)), n) for n in range(size // 200))
    return b"".join(series)


async def _inputs(checkout: Path, scale: int) -> _Rows:
    blocks = BATCH_BLOCKS * scale
    batch = _batch(blocks)
    async with AsyncExitStack() as stack:
        router = await stack.enter_async_context(streaming_router(2 * blocks))
        pages = router.worker.pages
        large_page = pages[b"/metrics"].partition(b"\r\n\r\n")[2] + _old_adapter_series(PAGE_BYTES * scale)
        events = stack.enter_context(zmq.asyncio.Context.instance().socket(zmq.XPUB))
        port = events.bind_to_random_port("tcp://127.0.0.1")
        pages[b"/kv_event_sources"] = reply({"0": {"endpoint": f"tcp://127.0.0.1:{port}"}})
        router.configure([])
        await router.start(checkout)
        await events.recv()  # its subscription

        async def publish() -> None:
            await events.send_multipart([b"", bytes(8), batch], copy=False)
            while (await router.workers())[0]["blocks"]["gpu"] < blocks:
                await asyncio.sleep(POLL_SECONDS)

        yield "One batch of events", f"{blocks:,} blocks", await router.measure(publish)
        pages[b"/metrics"] = reply(large_page)
        stall = await router.measure(partial(asyncio.sleep, 2 * STEADY_SECONDS))
        yield "A worker's /metrics is large", f"{len(large_page) / 1e6:.1f} MB", stall


async def growth(other: Path | None) -> Table:
    checkouts = {"this": THIS_CHECKOUT}
    if other:
        checkouts[other.name] = other
    rows: dict[str, list[list[str]]] = {}
    for name, checkout in checkouts.items():
        for part in (_fleet, _keys, _inputs):
            for scale in SCALES:
                async for what, size, stall in part(checkout, scale):
                    times = [f"{stall.added_gap * 1000:.0f}", f"{stall.longest_turn * 1000:.0f}"]
                    totals = [f"{stall.cpu:.2f}", f"{stall.elapsed:.1f}"]
                    rows.setdefault(what, []).append([what, name, size, *times, *totals])
    return Table(
        ["Beside a stream", "Router", "Size", "Added gap, ms", "Longest turn, ms", "CPU, s", "Over, s"],
        [row for group in rows.values() for row in group],
        f"Growth. Each worker of the fleet has {ADAPTERS:,} adapters.",
    )
