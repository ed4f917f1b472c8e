"""Fit the engine model to a live vLLM worker, and write a file for `--profile`."""

import argparse
import os
import re
from pathlib import Path

from kvrouter.errors import InputError
from kvrouter_loadtest.options import add_output_options, count, new_file


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="an idle vLLM worker; the probes flush its prefix cache")
    text = "where to write the profile (default: %(default)s)"
    parser.add_argument("--output", type=new_file, default=Path("profile.json"), metavar="FILE", help=text)
    parser.add_argument("--api-key", metavar="KEY", help="default: OPENAI_API_KEY")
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
    api_key = (args.api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
    if not re.fullmatch(r"[ -~]*", api_key):
        raise InputError("the API key has characters that a header cannot carry")
    # Imported here, so that --help stays quick.
    import uvloop

    from kvrouter_loadtest.bench.endpoint import base_url
    from kvrouter_loadtest.calibration.procedure import calibrate, show

    show(args, uvloop.run(calibrate(base_url(args.url), api_key or None, args)))
    return 0
