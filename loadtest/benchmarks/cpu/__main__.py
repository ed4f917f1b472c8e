"""python -m benchmarks.cpu"""

import argparse
import gc
import sys
from pathlib import Path

import uvloop

from benchmarks.cpu import decisions, growth, index, relay, streams
from benchmarks.cpu.canned import BLOCKS
from benchmarks.cpu.rig import rig
from kvrouter.errors import InputError
from kvrouter.serve import allow_many_connections
from kvrouter_loadtest.commands.options.common import count
from kvrouter_loadtest.reports.output import Table, emit

PARTS = ("cpu", "ttft", "gaps", "decisions", "memory", "warm", "growth", "soak")


async def _measure(part: str, args: argparse.Namespace) -> Table:
    if part in ("decisions", "memory"):
        return decisions.decisions() if part == "decisions" else index.memory()
    if part == "growth":
        return await growth.growth(args.beside)
    async with rig(args.tokenizer, index.WARM_CAPACITY if part == "warm" else BLOCKS) as built:
        if part == "warm":
            return await index.warm_start(built)
        if part == "soak":
            return await streams.soak(built, args.minutes)
        return await {"cpu": relay.cpu, "ttft": relay.added_ttft, "gaps": streams.gaps}[part](
            built, args.rounds
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="What kvrouter costs, beside vllm-router, smg and nginx.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=count, default=5, metavar="N", help="(default: 5)")
    parser.add_argument("--minutes", type=count, default=20, metavar="N", help="of the soak (default: 20)")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="folder or hub id")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="another router, for `growth`")
    args = parser.parse_args(namespace=argparse.Namespace(json=False))
    allow_many_connections()
    # A collection here would count as a router's delay.
    gc.freeze()
    gc.set_threshold(200_000)
    for part in args.only:
        emit(args, part, None, [uvloop.run(_measure(part, args))])


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
