"""One run over HTTP, through a router process, on emulated workers."""

import gc
from collections.abc import Sequence

from kvrouter_loadtest.bench.lag import LagWatch
from kvrouter_loadtest.bench.replay import Dialect, PromptFormat, replay
from kvrouter_loadtest.bench.router_process import router_process, slo_flags
from kvrouter_loadtest.emulator import MODEL_NAME, emulated_fleet
from kvrouter_loadtest.reports.measures import Outcome, Slo
from kvrouter_loadtest.simulator import Fleet
from kvrouter_loadtest.workloads.workload import Workload


async def run_live(
    traffic: Workload, fleet: Fleet, slo: Slo, router: Sequence[str], prompts: PromptFormat
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    async with emulated_fleet(fleet.workers, fleet.engine) as workers:
        flags = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--log-level", "error"]
        flags += [*slo_flags(slo), "--worker-urls", *workers.urls]
        async with router_process(flags, router) as process:
            gc.collect()
            gc.disable()  # a collection would stall the emulated workers
            watch = LagWatch()
            await replay(traffic, process.url, MODEL_NAME, outcomes.append, dialect=Dialect(prompts))
            gc.enable()
            if (strain := watch.stop()).excessive:
                print(f"The next run is in doubt: {strain}")
    return outcomes
