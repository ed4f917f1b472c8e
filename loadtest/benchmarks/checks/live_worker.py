"""A calibrated profile against its worker, on traffic that calibration never saw.

Questions about shared documents arrive at random, so prefills queue, stall answers and hit the cache in part.
The worker must be idle, and started with --enable-prompt-tokens-details.
"""

import argparse
import asyncio
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from kvrouter.blocks import pack
from kvrouter.errors import InputError
from kvrouter_loadtest.bench.endpoint import base_url
from kvrouter_loadtest.commands.options.common import add_output_options, count, positive
from kvrouter_loadtest.engine import Engine, EngineConfig, Sequence, VirtualClock
from kvrouter_loadtest.engine.calibration.file import read_profile
from kvrouter_loadtest.engine.calibration.worker import LiveWorker
from kvrouter_loadtest.reports.measures import Outcome, Slo, summarize
from kvrouter_loadtest.reports.output import emit, milliseconds
from kvrouter_loadtest.reports.parts import Table
from kvrouter_loadtest.workloads.workload import WORD_IDS

DOCUMENTS = 8


@dataclass(frozen=True, slots=True)
class Call:
    start: float
    prompt: list[int]
    output_tokens: int


def questions(requests: int, rate: float, seed: int) -> list[Call]:
    """The seed sets the lengths and times. The tokens are new each time, so that no earlier run is cached."""
    draw = random.Random(seed)
    fresh = random.Random()
    documents = [fresh.choices(WORD_IDS, k=draw.randint(300, 1200)) for _ in range(DOCUMENTS)]
    calls = []
    start = 0.0
    for _ in range(requests):
        prompt = draw.choice(documents) + fresh.choices(WORD_IDS, k=draw.randint(20, 300))
        calls.append(Call(start, prompt, draw.randint(16, 48)))
        start += draw.expovariate(rate)
    return calls


async def on_worker(worker: LiveWorker, calls: list[Call]) -> list[Outcome]:
    began = time.monotonic()

    async def send(call: Call) -> Outcome:
        await asyncio.sleep(began + call.start - time.monotonic())
        return await worker.ask(call.prompt, call.output_tokens)

    return await asyncio.gather(*map(send, calls))


def on_model(config: EngineConfig, calls: list[Call]) -> list[Outcome]:
    clock = VirtualClock()
    sequences = []
    engine = Engine(config, clock)
    for call in calls:
        clock.run(call.start)
        sequences.append(Sequence(pack(call.prompt + [0] * call.output_tokens), len(call.prompt)))
        engine.submit(sequences[-1])
    clock.run()
    return [
        Outcome(
            each.arrived_at, each.token_times, each.prompt_length, each.cached_tokens or 0, each.output_length
        )
        for each in sequences
    ]


async def compare(args: argparse.Namespace) -> None:
    calls = questions(args.requests, args.rate, args.seed)
    modelled = on_model(read_profile(args.profile).engine(), calls)
    live = await on_worker(await LiveWorker.examine(base_url(args.url)), calls)
    equal = sum((a.cached_tokens or 0) == b.cached_tokens for a, b in zip(live, modelled, strict=True))
    real = summarize(live, Slo())
    model = summarize(modelled, Slo())
    figures = {
        "TTFT, median": (real.ttft.p50, model.ttft.p50),
        "TTFT, p90": (real.ttft.p90, model.ttft.p90),
        "TPOT, median": (real.tpot.p50, model.tpot.p50),
        "TPOT, p90": (real.tpot.p90, model.tpot.p90),
    }
    rows = [[name, milliseconds(a), milliseconds(b), f"{b / a - 1:+.0%}"] for name, (a, b) in figures.items()]
    verdict = (
        f"Cached tokens are equal in {equal} of {len(calls)} requests; the hit rate was {real.hit_rate:.0%}."
    )
    data = {"worker": real, "model": model, "equal_cached_tokens": equal}
    emit(args, "The model and a worker", data, [Table(["", "Worker", "Model", "Error"], rows), verdict])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", metavar="URL")
    parser.add_argument("--profile", type=Path, required=True, metavar="FILE")
    parser.add_argument("--requests", type=count, default=30)
    parser.add_argument("--rate", type=positive, default=0.1, help="the default suits a worker on a CPU")
    parser.add_argument("--seed", type=int, default=0)
    add_output_options(parser, report=False)
    try:
        asyncio.run(compare(parser.parse_args()))
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
