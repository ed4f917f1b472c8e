"""Show the router beside round robin, on emulated vLLM workers. Needs no GPU, Redis or download."""

import argparse

from kvrouter_loadtest.commands.options.common import between

MAX_SECONDS = 3600


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--duration",
        type=between(0.001, MAX_SECONDS),
        default=30.0,
        metavar="S",
        help="seconds of traffic (default: 30)",
    )


def run(args: argparse.Namespace) -> int:
    # Imported here, so that `kvrouter --help` stays quick.
    from kvrouter_loadtest.commands.runners.demo import main

    return main(args.duration)
