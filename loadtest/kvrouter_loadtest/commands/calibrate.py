"""Fit the engine model to a live vLLM worker, and write a file for `--profile`."""

import argparse
import os

from kvrouter.errors import InputError
from kvrouter_loadtest.bench.api_key import key_kept_out_of_errors
from kvrouter_loadtest.commands.options.api_key import add_api_key_options, api_key_from
from kvrouter_loadtest.commands.options.common import add_output_options, count, output_file
from kvrouter_loadtest.engine.calibration.file import PROFILE


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="an idle vLLM worker; the probes flush its prefix cache")
    text = "where to write the profile (default: %(default)s)"
    parser.add_argument(
        "--output", type=output_file(PROFILE), default="profile.json", metavar="FILE", help=text
    )
    add_api_key_options(parser)
    group = parser.add_argument_group("what a worker does not report")
    for flag, default, text in (
        ("--tensor-parallel-size", 1, "the GPUs that it takes (default: 1)"),
        ("--max-num-batched-tokens", None, "its step budget (default: inferred, as a power of two)"),
        ("--max-num-seqs", 256, "the most requests in its steps (default: 256)"),
        ("--kv-bytes-per-token", None, "from `kvrouter kv-size` (default: from the model, if it is found)"),
    ):
        group.add_argument(flag, type=count, default=default, metavar="N", help=text)
    add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    api_key = api_key_from(args)
    if args.report and os.path.realpath(args.report.path) == os.path.realpath(args.output.path):
        raise InputError("--output and --report name the same file")
    # Imported here, so that --help stays quick.
    import uvloop

    from kvrouter_loadtest.bench.endpoint import base_url
    from kvrouter_loadtest.engine.calibration.procedure import calibrate, show

    url = base_url(args.url)
    with key_kept_out_of_errors(api_key):
        calibration = uvloop.run(calibrate(url, api_key, args))
    show(args, calibration)
    return 0
