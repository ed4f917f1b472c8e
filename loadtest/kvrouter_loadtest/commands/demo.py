"""Show the router beside round robin, on emulated vLLM workers. Needs no GPU, Redis or download."""

import argparse

MAX_SECONDS = 3600


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--duration", type=_seconds, default=30.0, metavar="S", help="seconds of traffic (default: 30)"
    )


def run(args: argparse.Namespace) -> int:
    # Imported here, so that `kvrouter --help` stays quick.
    from kvrouter_loadtest.commands.runners.demo import main

    return main(args.duration)


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) <= MAX_SECONDS:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0 and at most {MAX_SECONDS}")
