"""Plays a workload through kvrouter, vllm-router or smg, started afresh in front of the same workers."""

import asyncio
import gc
import math
import random
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

import httpx

from kvrouter.vllm.event_sources import read_event_sources
from kvrouter.vllm.metrics import read_metrics
from kvrouter.vllm.models import read_models
from kvrouter_loadtest.bench.lag import LagWatch
from kvrouter_loadtest.bench.replay import Dialect, PromptFormat, probe, replay
from kvrouter_loadtest.bench.router_process import RouterProcess, router_process, slo_flags
from kvrouter_loadtest.reports.measures import Outcome, Slo, Summary, summarize
from kvrouter_loadtest.reports.output import warn
from kvrouter_loadtest.workloads.workload import MAX_ID, Workload

REPLICAS = 3
START_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Comparison:
    """What all the routers have in common."""

    slo: Slo
    timeout: float  # of a request
    redis_url: str = ""  # for the replicas
    prompt_format: PromptFormat | None = None  # None for the one that suits each router
    duration: float = math.inf  # later turns are not sent

    async def run(self, router: str, worker_urls: Sequence[str], workload: Workload) -> Summary:
        """`router` is kvrouter, vllm-router, smg or replicas: several of kvrouter, which take turns."""
        model, event_flags = await _describe(worker_urls)
        # smg takes no token ids, and vllm-router's index needs them.
        suited: PromptFormat = "text" if router == "smg" else "ids"
        dialect = Dialect(self.prompt_format or suited, timeout=self.timeout)
        async with AsyncExitStack() as stack:
            processes = await self._start(stack, router, worker_urls, event_flags)
            async with asyncio.timeout(START_SECONDS):
                for process in processes:
                    await _wait_until_it_serves(process.url, model, dialect)
            gc.collect()  # a collection would stall emulated workers
            gc.disable()
            stack.callback(gc.enable)
            watch = LagWatch()
            outcomes = await _play(workload, processes, model, dialect, self.duration)
            strain = watch.stop()
        if strain.excessive:
            warn(f"{router}'s run is in doubt: {strain}")
        return summarize(outcomes, self.slo)

    async def _start(
        self, stack: AsyncExitStack, router: str, worker_urls: Sequence[str], event_flags: list[str]
    ) -> list[RouterProcess]:
        flags = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--log-level", "error"]
        flags += ["--worker-urls", *worker_urls]
        if router == "vllm-router":
            # Its tier weights are on by default: a hit in CPU memory counts for 0.8.
            starts = [router_process([*flags, "--policy", "kv_aware", *event_flags], [router], "/health")]
        elif router == "smg":
            starts = [router_process([*flags, "--policy", "cache_aware"], [router, "launch"], "/health")]
        elif router == "replicas":
            flags += [*slo_flags(self.slo), "--redis-url", self.redis_url]
            starts = [router_process(flags) for _ in range(REPLICAS)]
        else:
            starts = [router_process([*flags, *slo_flags(self.slo)])]
        return [await stack.enter_async_context(start) for start in starts]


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


async def _wait_until_it_serves(url: str, model: str, dialect: Dialect) -> None:
    while True:
        outcome, _ = await probe(url, model, dialect, words=8)
        if outcome.served:
            return
        await asyncio.sleep(0.5)


async def _play(
    workload: Workload, processes: Sequence[RouterProcess], model: str, dialect: Dialect, duration: float
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    # Real workers outlive a run, and must not hold the prompts of the last one.
    offset = random.randrange(MAX_ID // 4)
    async with asyncio.TaskGroup() as tasks:
        for number, process in enumerate(processes):
            share = replace(workload, sessions=workload.sessions[number :: len(processes)])
            tasks.create_task(
                replay(
                    share, process.url, model, outcomes.append, duration, dialect=dialect, id_offset=offset
                )
            )
    return outcomes
