"""kvrouter beside the real vllm-router and smg, over HTTP. On emulated workers, its simulation too."""

import argparse
import shutil
import sys

from kvrouter.errors import InputError
from kvrouter_loadtest.commands.options.common import add_output_options, add_slo_options, count, rates
from kvrouter_loadtest.commands.options.cpu_tier import add_cpu_tier_options
from kvrouter_loadtest.commands.options.workload import add_workload_options

RIVALS = ("vllm-router", "smg")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rate", type=rates, required=True, metavar="R[,R...]")
    parser.add_argument(
        "--routers", nargs="+", choices=("kvrouter", *RIVALS, "replicas"), default=("kvrouter", *RIVALS)
    )
    parser.add_argument("--redis-url", default="", metavar="URL", help="for the replicas")
    parser.add_argument("--workers", type=count, default=4, metavar="N", help="emulated ones (default: 4)")
    parser.add_argument(
        "--worker-urls", nargs="+", metavar="URL", help="real ones, with KV events and replay"
    )
    parser.add_argument("--timeout", type=count, default=600, metavar="S", help="a longer request fails")
    add_cpu_tier_options(parser)
    add_workload_options(parser)
    add_slo_options(parser)
    add_output_options(parser, report=False)


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in args.routers if name in RIVALS and not shutil.which(name)]:
        raise InputError(f"not on the path: {', '.join(missing)}")
    if "replicas" in args.routers and not args.redis_url:
        raise InputError("replicas need --redis-url")
    if args.worker_urls and args.kv_offloading_size:
        raise InputError("--kv-offloading-size is for emulated workers; give it to the real ones instead")
    from kvrouter_loadtest.commands.runners.compare import compare

    compare(args)
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    configure(parser)
    try:
        run(parser.parse_args())
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
