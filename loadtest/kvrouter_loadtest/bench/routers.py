"""kvrouter beside the real vllm-router and smg, over HTTP. On emulated workers, its simulation too."""

import argparse
import asyncio
import gc
import random
import shutil
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

import httpx
import uvloop

from kvrouter.errors import InputError
from kvrouter.vllm.event_sources import read_event_sources
from kvrouter.vllm.metrics import read_metrics
from kvrouter.vllm.models import read_models
from kvrouter_loadtest.bench.lag import LagWatch
from kvrouter_loadtest.bench.replay import Dialect, probe, replay
from kvrouter_loadtest.bench.router_process import KVROUTER, router_process
from kvrouter_loadtest.commands.options.common import (
    add_output_options,
    add_slo_options,
    count,
    rates,
    slo_flags,
    slo_from,
)
from kvrouter_loadtest.commands.options.workload import add_workload_options, workload_from
from kvrouter_loadtest.emulator import emulated_fleet
from kvrouter_loadtest.engine import EngineConfig
from kvrouter_loadtest.reports.measures import Outcome, Summary, summarize
from kvrouter_loadtest.reports.output import emit, warn
from kvrouter_loadtest.reports.summaries import summary_table
from kvrouter_loadtest.simulator import Fleet, simulate
from kvrouter_loadtest.workloads.workload import MAX_ID, Workload
from kvrouter_policies.goodput import Goodput

ROUTERS = ("kvrouter", "vllm-router", "smg")
REPLICAS = "replicas"  # three of kvrouter, which get the sessions in turn


async def _describe(urls: Sequence[str]) -> tuple[str, list[str]]:
    """The model's name, and the flags that feed vllm-router the workers' events."""
    async with httpx.AsyncClient(trust_env=False) as http:
        model = read_models((await http.get(f"{urls[0]}/v1/models")).content)[0]["id"]
        block_size = read_metrics((await http.get(f"{urls[0]}/metrics")).content).block_size
        flags = ["--kv-event-model", model, "--kv-event-block-size", str(block_size)]
        for url in urls:
            (source,) = read_event_sources((await http.get(f"{url}/kv_event_sources")).json(), url).values()
            flags += ["--kv-event-source", f"{url}={source.endpoint}"]
            flags += ["--kv-event-replay-source", f"{url}={source.replay_endpoint}"]
    return model, flags


async def _run(args: argparse.Namespace, router: str, workload: Workload) -> Summary:
    slo, outcomes = slo_from(args), list[Outcome]()
    async with AsyncExitStack() as stack:
        urls = args.worker_urls or (await stack.enter_async_context(emulated_fleet(args.workers))).urls
        model, events = await _describe(urls)
        flags = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--log-level", "error"]
        command, more = {
            "kvrouter": (KVROUTER, slo_flags(slo)),
            REPLICAS: (KVROUTER, [*slo_flags(slo), "--redis-url", args.redis_url]),
            "vllm-router": (["vllm-router"], ["--policy", "kv_aware", *events]),
            "smg": (["smg", "launch"], ["--policy", "cache_aware"]),
        }[router]
        routers = [
            await stack.enter_async_context(
                router_process([*flags, *more, "--worker-urls", *urls], command, "/health")
            )
            for _ in range(3 if router == REPLICAS else 1)
        ]
        # Each gets the form that suits it: smg takes no token ids, and vllm-router's index needs them.
        dialect = Dialect("text" if router == "smg" else "ids", timeout=args.timeout)
        async with asyncio.timeout(60):
            for each in routers:
                while not (await probe(each.url, model, dialect, 8))[0].served:
                    await asyncio.sleep(0.5)
        gc.collect()  # a collection would stall the emulated workers
        gc.disable()
        stack.callback(gc.enable)
        watch = LagWatch()
        offset = random.randrange(MAX_ID // 4)
        async with asyncio.TaskGroup() as tasks:
            for number, each in enumerate(routers):
                share = replace(workload, sessions=workload.sessions[number :: len(routers)])
                tasks.create_task(
                    replay(share, each.url, model, outcomes.append, dialect=dialect, id_offset=offset)
                )
        if (strain := watch.stop()).excessive:
            warn(f"{router}'s run is in doubt: {strain}")
    return summarize(outcomes, slo)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=rates, required=True, metavar="R[,R...]")
    parser.add_argument("--routers", nargs="+", choices=(*ROUTERS, REPLICAS), default=ROUTERS)
    parser.add_argument("--redis-url", metavar="URL", help="for the replicas")
    parser.add_argument("--workers", type=count, default=4, metavar="N", help="emulated ones (default: 4)")
    parser.add_argument(
        "--worker-urls", nargs="+", metavar="URL", help="real ones, with KV events and replay"
    )
    parser.add_argument("--timeout", type=count, default=600, metavar="S", help="a longer request fails")
    add_workload_options(parser)
    add_slo_options(parser)
    add_output_options(parser, report=False)
    args = parser.parse_args()
    if missing := [name for name in args.routers if name in ROUTERS[1:] and not shutil.which(name)]:
        parser.error(f"not on the path: {', '.join(missing)}")
    if REPLICAS in args.routers and not args.redis_url:
        parser.error("replicas need --redis-url")
    results: dict[str, dict[str, Summary]] = {}
    for rate in args.rate:
        workload, slo = workload_from(args, rate), slo_from(args)
        runs = results[f"At {rate:g} req/s"] = {
            name: uvloop.run(_run(args, name, workload)) for name in args.routers
        }
        if not args.worker_urls:
            outcomes = simulate(workload, Fleet(EngineConfig(), args.workers), Goodput(), slo).outcomes
            runs["kvrouter, simulated"] = summarize(outcomes, slo)
    emit(
        args,
        "Routers over HTTP",
        results,
        [summary_table(runs, title=title) for title, runs in results.items()],
    )


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
