"""Attainment with several tokens an event, beside that with one, at the same token rate and prefill speed."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path

import uvloop

from benchmarks.goodput.live import run_live
from benchmarks.goodput.workloads import TRACES, workload
from kvrouter_loadtest.bench.router_process import KVROUTER
from kvrouter_loadtest.commands.options.common import add_slo_options, count, rate, slo_from
from kvrouter_loadtest.engine import EngineConfig, MeasuredModel, SpeculativeConfig
from kvrouter_loadtest.reports.measures import summarize
from kvrouter_loadtest.simulator import Fleet, simulate
from kvrouter_loadtest.workloads.workload import first_requests
from kvrouter_policies.goodput import Goodput

# By the tokens of an event.
DRAFTERS = {
    "1": None,
    "3": SpeculativeConfig(2, synthetic_acceptance_length=3),
    "1-5": SpeculativeConfig(4, synthetic_acceptance_rates=(0.8, 0.6, 0.4, 0.2)),
}


def engine_with(drafter: SpeculativeConfig | None) -> EngineConfig:
    """The default engine, with decode steps as many times longer as they give more tokens."""
    plain = EngineConfig(block_size=256)
    if drafter is None:
        return plain
    tokens = replace(plain, speculative_config=drafter).tokens_per_step
    costs = replace(
        plain.costs,
        per_step=tokens * plain.costs.per_step,
        weight_read=tokens * plain.costs.weight_read,
        per_context_token=tokens * plain.costs.per_context_token,
    )
    model = plain.model
    cache_tokens = plain.num_blocks * plain.block_size
    slowed = MeasuredModel(
        model.name, model.hub_id, model.max_model_len, model.kv_bytes_per_token, cache_tokens, costs
    )
    return replace(plain, model=slowed, speculative_config=drafter)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder with the traces")
    parser.add_argument("--trace", choices=TRACES, default="conversation")
    parser.add_argument("--requests", type=count, default=2000, help="the trace's first so many")
    parser.add_argument("--rate", type=rate, required=True)
    parser.add_argument("--workers", type=count, default=4)
    parser.add_argument("--seeds", type=count, default=3)
    parser.add_argument("--tokens", nargs="+", choices=DRAFTERS, default=DRAFTERS, help="in an event")
    text = "run over HTTP, on emulated workers; a COMMAND takes the place of `kvrouter serve`"
    parser.add_argument("--live", nargs="?", type=shlex.split, const=KVROUTER, metavar="COMMAND", help=text)
    add_slo_options(parser)
    args = parser.parse_args()
    slo = slo_from(args)
    for tokens in args.tokens:
        fleet = Fleet(engine_with(DRAFTERS[tokens]), args.workers)
        shares = []
        for seed in range(args.seeds):
            traffic = workload(args.trace, args.traces, args.rate, seed)
            traffic = replace(traffic, sessions=first_requests(traffic.sessions, args.requests))
            if args.live:
                outcomes = uvloop.run(run_live(traffic, fleet, slo, args.live, "ids"))
            else:
                outcomes = simulate(traffic, fleet, Goodput(), slo, seed).outcomes
            shares.append(summarize(outcomes, slo).attainment)
        by_seed = ", ".join(f"{share:.1%}" for share in shares)
        print(f"{tokens} in an event: {sum(shares) / len(shares):.1%} within the SLO ({by_seed})", flush=True)


if __name__ == "__main__":
    main()
