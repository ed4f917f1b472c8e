"""The flags that describe simulated nodes and their links."""

import argparse
from typing import TYPE_CHECKING

from kvrouter_loadtest.commands.options.common import count, gbps
from kvrouter_loadtest.commands.options.engine import add_engine_options, engine_from

if TYPE_CHECKING:
    from kvrouter_loadtest.simulator import Fleet

MAX_WORKERS = 1024
# Most of a simulation's time goes to blocks, and coarse ones lose few hits.
BLOCK_SIZE = 256


def add_fleet_options(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    """Returns the group, for the flags that say how many workers there are."""
    add_engine_options(parser, BLOCK_SIZE)
    group = parser.add_argument_group("fleet")
    group.add_argument("--gpus-per-node", type=count, default=8, metavar="N", help="(default: 8)")
    for flag, default, text in (("--gbps", 400, "between nodes"), ("--node-gbps", 3600, "within a node")):
        text = f"link speed {text} (default: {default})"
        group.add_argument(flag, type=gbps, default=default, metavar="GBPS", help=text)
    return group


def worker_count(text: str) -> int:
    if text == "0":
        return 0
    number = count(text)
    if number > MAX_WORKERS:
        raise argparse.ArgumentTypeError(f"{text!r} is over {MAX_WORKERS}")
    return number


def fleet_from(args: argparse.Namespace) -> "Fleet":
    """With no workers yet. Raises InputError."""
    from kvrouter_loadtest.simulator import Fleet

    engine = engine_from(args, BLOCK_SIZE)
    return Fleet(engine, gpus_per_node=args.gpus_per_node, node_gbps=args.node_gbps, gbps=args.gbps)
