"""The flags that describe an emulated or simulated worker."""

import argparse

from kvrouter_loadtest.engine import EngineConfig
from kvrouter_loadtest.options import count


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    group, default = parser.add_argument_group("workers"), EngineConfig()
    for name, text in (("max_num_batched_tokens", "the step budget"), ("block_size", "tokens in a KV block")):
        flag, text = "--" + name.replace("_", "-"), f"{text} (default: %(default)s)"
        group.add_argument(flag, type=count, default=getattr(default, name), metavar="N", help=text)


def engine_from(args: argparse.Namespace) -> EngineConfig:
    """Raises InputError."""
    return EngineConfig(block_size=args.block_size, max_num_batched_tokens=args.max_num_batched_tokens)
