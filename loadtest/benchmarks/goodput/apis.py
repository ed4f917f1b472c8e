"""Attainment of the same prompts through chat, Messages and Responses, over HTTP on emulated workers."""

import argparse
from dataclasses import replace
from pathlib import Path

import uvloop

from benchmarks.goodput.cases import ENGINE, SLOS
from benchmarks.goodput.live import run_live
from benchmarks.goodput.workloads import workload
from kvrouter_loadtest.bench.replay import PromptFormat
from kvrouter_loadtest.bench.router_process import KVROUTER
from kvrouter_loadtest.reports.measures import summarize
from kvrouter_loadtest.simulator import Fleet
from kvrouter_loadtest.workloads.workload import first_requests

APIS: tuple[PromptFormat, ...] = ("chat", "messages", "responses")
WORKERS = 4
REQUESTS = 300
RATE = 6.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder with the traces")
    traffic = workload("conversation", parser.parse_args().traces, RATE, seed=1)
    traffic = replace(traffic, sessions=first_requests(traffic.sessions, REQUESTS))

    def attainment(api: PromptFormat) -> float:
        outcomes = uvloop.run(run_live(traffic, Fleet(ENGINE, WORKERS), SLOS["C"], KVROUTER, api))
        return summarize(outcomes, SLOS["C"]).attainment

    # Neither a cold process nor a slow spell of the machine should count against one API.
    print(f"warm-up: {attainment(APIS[0]):.1%}", flush=True)
    for api in (*APIS, *reversed(APIS)):
        print(f"{api}: {attainment(api):.1%} within the SLO", flush=True)


if __name__ == "__main__":
    main()
