"""Serve emulated vLLM workers, for any router to stand in front of."""

import argparse

from kvrouter.errors import InputError
from kvrouter_loadtest.commands.options.common import add_output_options, count, gbps
from kvrouter_loadtest.commands.options.engine import add_engine_options, engine_from

MAX_WORKERS = 256
MAX_PORT = 65535


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=count, default=4, metavar="N", help="how many (default: 4)")
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    parser.add_argument(
        "--port",
        type=int,
        default=8000,
        help="the first of consecutive ports, or 0 for any free ones (default: %(default)s)",
    )
    parser.add_argument(
        "--gbps",
        type=gbps,
        default=400,
        help="each worker's link for KV transfers (default: %(default)s)",
    )
    text = "the CPU tier's events carry their tokens, as with vLLM's option of this name"
    parser.add_argument("--self-describing-kv-events", action="store_true", help=text)
    add_engine_options(parser)
    add_output_options(parser, report=False)


def run(args: argparse.Namespace) -> int:
    if args.workers > MAX_WORKERS:
        raise InputError(f"--workers is at most {MAX_WORKERS}")
    last = MAX_PORT + 1 - args.workers
    if not 0 <= args.port <= last:
        raise InputError(f"--port must be from 0 to {last}, as each worker takes one")
    if args.self_describing_kv_events and not args.kv_offloading_size:
        raise InputError("--self-describing-kv-events needs --kv-offloading-size")
    config = engine_from(args)
    # Imported here, so that --help stays quick.
    import uvloop

    from kvrouter.serve import allow_many_connections
    from kvrouter_loadtest.emulator.standalone import serve

    allow_many_connections()
    uvloop.run(serve(args, config))
    return 0
