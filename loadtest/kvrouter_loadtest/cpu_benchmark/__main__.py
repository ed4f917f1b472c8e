"""python -m kvrouter_loadtest.cpu_benchmark"""

import argparse
import asyncio
import os
import shutil
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

import httpx
import uvloop
from rich.console import Console
from rich.progress import track
from rich.table import Table

from kvrouter_loadtest.cpu_benchmark.canned import CHUNKS, CannedWorker, send_chats
from kvrouter_loadtest.router_process import RouterProcess, router_process

WORKERS = 4
ROUNDS = 5
# Name: (requests, connections, streamed).
LOADS = {"small chat request": (5_000, 32, False), "streamed chunk": (200, 100, True)}


def cpu_seconds(pid: int) -> float:
    """User and system time of all the process's threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def microseconds(
    router: RouterProcess, requests: int, connections: int, streamed: bool, first: int
) -> float:
    numbers, before = iter(range(first, first + requests)), cpu_seconds(router.pid)
    await asyncio.gather(*(send_chats(router.url, numbers, stream=streamed) for _ in range(connections)))
    return (cpu_seconds(router.pid) - before) * 1e6 / (requests * CHUNKS if streamed else requests)


async def benchmark(rival: str, tokenizer: str, redis_url: str | None) -> Table:
    async with AsyncExitStack() as stack:
        flags = ["--log-level", "error", "--worker-urls"]
        for _ in range(WORKERS):
            server = await asyncio.get_running_loop().create_server(
                lambda: CannedWorker(tokenizer), "127.0.0.1", 0
            )
            stack.callback(server.close)
            flags.append(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        ours = await stack.enter_async_context(
            router_process([*flags, *(["--redis-url", redis_url] if redis_url else [])])
        )
        theirs = await stack.enter_async_context(
            router_process([*flags, "--policy", "cache_aware"], [rival], "/health")
        )
        tokens = httpx.get(f"{ours.operator_url}/status", trust_env=False).json()["tokenizers"]["m"]
        if tokens != "exact":
            sys.exit(f"kvrouter would be measured without tokenizing: {tokens}")
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in LOADS}
        # Round 0 warms up. The routers take turns, so that a drift of the machine hits both.
        for number in track(range(ROUNDS + 1), "Measuring", console=Console(stderr=True), transient=True):
            for name, load in LOADS.items():
                pair = (
                    await microseconds(ours, *load, number * 10**6),
                    await microseconds(theirs, *load, number * 10**6),
                )
                results[name] += [pair] if number else []
    table = Table("CPU per", "kvrouter, µs", "vllm-router, µs", "ratio", "ratio's range")
    for name, pairs in results.items():
        ratios = [a / b for a, b in pairs]
        medians = (f"{median(column):.1f}" for column in zip(*pairs, strict=True))
        table.add_row(name, *medians, f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description="Router CPU time, beside vllm-router's cache_aware policy.")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="folder or hub id")
    parser.add_argument("--redis-url", help="a Redis for kvrouter to store its index in")
    args = parser.parse_args()
    rival = shutil.which("vllm-router", path=str(Path(sys.executable).parent)) or shutil.which("vllm-router")
    if rival is None:
        parser.error("vllm-router is not installed: pip install vllm-router")
    Console().print(uvloop.run(benchmark(rival, args.tokenizer, args.redis_url)))


if __name__ == "__main__":
    main()
