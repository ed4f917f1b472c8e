"""Coding agents over HTTP, through one router, on emulated workers with a CPU tier."""

import argparse
from dataclasses import replace
from pathlib import Path

import uvloop

from benchmarks.goodput.agents import SLO, stretch
from benchmarks.goodput.cases import TIERED
from kvrouter_loadtest.bench.routers import Comparison
from kvrouter_loadtest.emulator import emulated_fleet
from kvrouter_loadtest.reports.measures import Summary, summarize
from kvrouter_loadtest.simulator import simulate
from kvrouter_loadtest.workloads.workload import Workload
from kvrouter_policies.goodput import Goodput

# Half of the simulated fleet, near kvrouter's limit.
FLEET = replace(TIERED, workers=4)
RATE = 2.0
SECONDS = 660.0
TIMEOUT_SECONDS = 600.0


async def run(router: str, comparison: Comparison, traffic: Workload) -> Summary:
    # vllm-router sees the CPU tier only in events that carry their tokens.
    async with emulated_fleet(FLEET.workers, FLEET.engine, self_describing=router == "vllm-router") as fleet:
        return await comparison.run(router, fleet.urls, traffic)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder with the traces")
    parser.add_argument("router", choices=["kvrouter", "vllm-router", "simulated"])
    parser.add_argument("--prompt-format", choices=["messages", "ids"], default="messages")
    args = parser.parse_args()
    traffic = stretch(args.traces, RATE, seed=1, place=0.0, seconds=SECONDS)
    if args.router == "simulated":
        outcomes = simulate(traffic, FLEET, Goodput(), SLO).outcomes
        summary = summarize([outcome for outcome in outcomes if outcome.arrival < SECONDS], SLO)
    else:
        comparison = Comparison(SLO, TIMEOUT_SECONDS, prompt_format=args.prompt_format, duration=SECONDS)
        summary = uvloop.run(run(args.router, comparison, traffic))
    print(
        f"{summary.offered} turns, {summary.failed} failed, {summary.attainment:.1%} within the SLO, "
        f"hit rate {summary.hit_rate:.1%}, TTFT {summary.ttft.p50:.2f} s and {summary.ttft.p99:.1f} s at p99"
    )


if __name__ == "__main__":
    main()
