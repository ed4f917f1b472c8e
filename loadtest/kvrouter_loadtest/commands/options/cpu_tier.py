"""The flags that give an emulated or simulated worker a CPU tier."""

import argparse
from dataclasses import replace

from kvrouter.errors import InputError
from kvrouter_loadtest.commands.options.common import between, gbps
from kvrouter_loadtest.engine import EngineConfig
from kvrouter_loadtest.engine.config import KV_SIZE_ADVICE

_BYTES_PER_GIGABIT = 1e9 / 8


def add_cpu_tier_options(parser: "argparse._ActionsContainer") -> None:
    text = "a worker's CPU memory for KV, over all its GPUs, as vLLM takes it (default: none)"
    parser.add_argument("--kv-offloading-size", type=between(0.001, 1e6), metavar="GIB", help=text)
    default = EngineConfig().host_bytes_per_second / _BYTES_PER_GIGABIT
    text = f"the speed at which each GPU loads KV from that memory (default: {default:g})"
    parser.add_argument("--host-gbps", type=gbps, metavar="GBPS", help=text)


def with_cpu_tier(config: EngineConfig, args: argparse.Namespace) -> EngineConfig:
    """Raises InputError."""
    if not args.kv_offloading_size:
        if args.host_gbps:
            raise InputError("--host-gbps needs --kv-offloading-size")
        return config
    if not config.model.kv_bytes_per_token:
        raise InputError(f"--kv-offloading-size needs the size of a token's KV: {KV_SIZE_ADVICE}")
    config = replace(config, kv_offloading_size=args.kv_offloading_size)
    if not config.num_cpu_blocks:
        raise InputError(
            f"--kv-offloading-size is in GiB, and must hold a block of {config.block_size:,} tokens"
        )
    if args.host_gbps:
        config = replace(config, host_bytes_per_second=args.host_gbps * _BYTES_PER_GIGABIT)
    return config
