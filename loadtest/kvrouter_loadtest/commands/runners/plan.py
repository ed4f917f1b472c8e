"""Turns the planner's flags into a problem, and its findings into words."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kvrouter.errors import InputError
from kvrouter_loadtest.commands.options.common import slo_from
from kvrouter_loadtest.commands.options.fleet import fleet_from
from kvrouter_loadtest.commands.options.workload import trace_warnings, workload_from
from kvrouter_loadtest.engine.config import NO_KV_SIZE
from kvrouter_loadtest.planner.launch import launch_commands
from kvrouter_loadtest.planner.shapes import BUDGETS, GRID, Problem, Rated, fewest_workers, rate_shapes
from kvrouter_loadtest.reports.output import counted, emit, milliseconds, notes, progress
from kvrouter_loadtest.reports.parts import Part, Plot, Table
from kvrouter_loadtest.simulator import Fleet
from kvrouter_loadtest.simulator.search import Goal, padding, require_fit
from kvrouter_loadtest.workloads.workload import Workload, first_requests

# Keeps a plan to a few minutes.
TRACE_REQUESTS = 1200


def advise(args: argparse.Namespace) -> None:
    base = _base_fleet(args)
    slo = slo_from(args)
    problem = Problem(_workloads(args), Goal(slo, args.attainment, strict=True))
    require_fit(problem.workload(10.0), base, problem.goal)
    budgets = [base.engine.max_num_batched_tokens]
    if not args.max_num_batched_tokens:
        budgets += [tokens for tokens in BUDGETS if tokens < budgets[0]]
    with progress() as bars:
        bar = bars.add_task("Simulating fleets", total=len(budgets) + min(base.workers - 1, 4))
        rated = rate_shapes(problem, base, budgets, lambda: bars.advance(bar))
        best, pays, verdict = _verdict(rated)
        bars.update(bar, description="Sizing the best", total=None)
        fleet = best.fleet
        target = None
        if args.rate and best.rate:
            fleet, checked = fewest_workers(problem, best, args.rate)
            target = {"rate": args.rate, **_shape(fleet), "simulated_at_rate": checked}
    commands = {}
    if best.rate:
        commands = launch_commands(fleet, slo, args.block_size)
    parts: list[Part] = [
        f"Simulated: {base.engine.model.name} on {base.gpus} x {base.engine.gpu.name}. SLO: {slo}.",
        f"Goodput is the highest rate with {args.attainment:.0%} in the SLO, and 99% started within 30 s.",
        _table(rated, best),
        *_plots(rated),
        verdict,
    ]
    if target:
        need = f"{args.rate:g} req/s needs {counted(fleet.gpus, 'GPU')}: {_name(fleet)}."
        if not checked:
            need += " That is in proportion; it was not simulated at this size."
        parts.append(need)
    parts += [f"\nOn {hosts}:\n  {command}" for hosts, command in commands.items()]
    warnings = [*trace_warnings(args), *_sampling(args)]
    parts += notes(warnings)
    data = {
        "simulated": True,
        "fleets": list(map(_data, rated)),
        "best": _data(best) if best.rate else None,
        "disaggregation_pays": pays,
        "target": target,
        "commands": commands,
        "warnings": warnings,
    }
    emit(args, "kvrouter plan", data, parts)


def _base_fleet(args: argparse.Namespace) -> Fleet:
    fleet = fleet_from(args)
    engine = fleet.engine
    size = engine.tensor_parallel_size
    if args.gpus < size or args.gpus % size:
        raise InputError(
            f"--gpus must be a multiple of {size}, the GPUs in one worker of {engine.model.name}"
        )
    if not engine.model.kv_bytes_per_token:
        raise InputError(NO_KV_SIZE)
    return replace(fleet, workers=args.gpus // size)


def _workloads(args: argparse.Namespace) -> Callable[[float], Workload]:
    if not args.trace:
        return partial(_generated, args)
    trace = workload_from(args)
    if not args.duration:
        trace = _opening(trace)
    return trace.at_rate


def _opening(trace: Workload) -> Workload:
    return replace(trace, sessions=first_requests(trace.sessions, TRACE_REQUESTS))


def _sampling(args: argparse.Namespace) -> list[str]:
    if not args.trace or args.duration:
        return []
    whole = workload_from(args)
    used = _opening(whole).requests
    if used == whole.requests:
        return []
    return [f"This plan is for the first {used:,} of {whole.requests:,} requests. --duration sets how many."]


def _generated(args: argparse.Namespace, rate: float) -> Workload:
    duration = args.duration or max(padding(rate), TRACE_REQUESTS / 2 / rate)
    return workload_from(argparse.Namespace(**{**vars(args), "duration": duration}), rate)


def _verdict(rated: list[Rated]) -> tuple[Rated, bool, str]:
    """On a tie the simpler fleet wins."""
    colocated = max((each for each in rated if not each.fleet.prefill), key=lambda each: each.rate)
    split = max((each for each in rated if each.fleet.prefill), key=lambda each: each.rate, default=None)
    if not colocated.rate and not (split and split.rate):
        return (
            colocated,
            False,
            "No fleet meets this SLO at any rate. Loosen it, or give a worker more or faster GPUs.",
        )
    if split is None:
        return colocated, False, "Disaggregation needs at least two workers; compare with more --gpus."
    if not colocated.rate:
        return split, True, "Disaggregation pays: no colocated fleet meets this SLO."
    ratio = split.rate / colocated.rate
    reason = (
        f"the best split, {_name(split.fleet)}, has {ratio:.2f} x the goodput of the best colocated fleet."
    )
    # One step of the search's grid is within its noise.
    if ratio > GRID**1.5:
        return split, True, f"Disaggregation pays: {reason}"
    return colocated, False, f"Disaggregation does not pay: {reason}"


def _name(fleet: Fleet) -> str:
    if fleet.prefill:
        return f"{fleet.prefill} prefill + {fleet.decode} decode"
    return f"{fleet.workers} colocated, step budget {fleet.engine.max_num_batched_tokens}"


def _shape(fleet: Fleet) -> dict[str, object]:
    counts = {"gpus": fleet.gpus, "workers": fleet.workers, "prefill": fleet.prefill, "decode": fleet.decode}
    return {**counts, "max_num_batched_tokens": fleet.engine.max_num_batched_tokens}


def _data(each: Rated) -> dict[str, object]:
    figures = {
        "goodput": each.rate,
        "goodput_per_gpu": each.rate / each.fleet.gpus,
        "link_use": each.link_use,
    }
    return {**_shape(each.fleet), **figures, "summary": each.summary}


def _table(rated: list[Rated], best: Rated) -> Table:
    rows = []
    for each in sorted(rated, key=lambda each: each.fleet.prefill):
        name = _name(each.fleet)
        if each is best and each.rate:
            name += " (best)"
        rates = [f"{each.rate:.3g}", f"{each.rate / each.fleet.gpus:.3g}"]
        latencies = [milliseconds(each.summary.ttft.p90), milliseconds(each.summary.itl.p99)]
        link_use = f"{each.link_use:.1%}" if each.fleet.prefill else "-"
        rows.append([name, *rates, *latencies, link_use])
    return Table(["Fleet", "req/s", "per GPU", "TTFT p90", "ITL p99", "Link use"], rows)


def _plots(rated: list[Rated]) -> list[Plot]:
    splits = sorted((each.fleet.prefill, each.rate) for each in rated if each.fleet.prefill)
    budgets = sorted((e.fleet.engine.max_num_batched_tokens, e.rate) for e in rated if not e.fleet.prefill)
    best = max(rate for _, rate in budgets)
    series = {"split": splits, "best colocated": [(prefill, best) for prefill, _ in splits]}
    plots = [Plot("Colocated fleets", "Step budget, tokens", "Goodput, req/s", {"": budgets}, log_x=True)]
    if splits:
        plots.append(Plot("Splits", "Prefill workers", "Goodput, req/s", series))
    return plots
