"""The benchmark's results as tables and plots. A figure is the mean over the seeds."""

from collections.abc import Iterator, Mapping
from statistics import mean
from typing import Any

from benchmarks.goodput.cases import SLOS, Case, cases
from benchmarks.goodput.episodes import OVERLOAD_MINUTES
from kvrouter_loadtest.reports.output import milliseconds
from kvrouter_loadtest.reports.parts import Part, Plot, Table

Results = Mapping[str, Any]

# Title: our side, and theirs.
_CONTESTS = {
    "Against the best default rival": ("ours", "rival"),
    "Against the best rival that is blind to the CPU tier": ("ours", "blind rival"),
    "With copies between CPU tiers, which no rival makes": ("ours sharing", "rival"),
    "Strict, against the best default rival's plain goodput": ("ours strict", "rival"),
    "Strict, with rivals and step budget tuned": ("ours tuned strict", "tuned rival strict"),
    "Against a tuned rival that refuses long prompts": ("ours", "capped rival"),
}


def parts(results: Results) -> list[Part]:
    found: list[Part] = [
        "All GPUs are simulated. " + "; ".join(f"SLO {k}: {v}" for k, v in SLOS.items()) + "."
    ]
    for title, (ours, theirs) in _CONTESTS.items():
        if rows := [row for case in cases() for row in _contest(results, case, ours, theirs)]:
            found.append(Table(["Case", "Rival", "req/s", "kvrouter", "Ratio", "By seed"], rows, title))
    return [
        *found,
        *_costs(results),
        *_ratios(results),
        *_overload(results),
        *_conversation_times(results),
        *_overloaded_agents(results),
        *_replacements(results),
        *_low_load(results),
        *_two_nodes(results),
    ]


def _sides(results: Results, case: Case, ours: str, theirs: str) -> tuple[Any, Any]:
    rivals_case = case.name
    if theirs == "rival" and "rival" not in case.sides:
        rivals_case = f"{case.workload}, {case.slo}"  # the plain case
    own = results.get(f"{case.name}: {ours}", [])
    rival = results.get(f"{rivals_case}: {theirs}", [])
    return own[: len(rival)], rival[: len(own)]


def _mean(scores: Any, key: str = "rate") -> float:
    return mean(float(score[key] or 0) for score in scores)


def _contest(results: Results, case: Case, ours: str, theirs: str) -> Iterator[list[str]]:
    own, rival = _sides(results, case, ours, theirs)
    if own and rival:
        names = " / ".join(dict.fromkeys(score["contender"] for score in rival))
        ratios = ", ".join(_ratio(a["rate"], b["rate"]) for a, b in zip(own, rival, strict=True))
        rates = _mean(rival), _mean(own)
        yield [case.name, names, *(f"{rate:.3g}" for rate in rates), _ratio(rates[1], rates[0]), ratios]


def _ratio(ours: float, theirs: float) -> str:
    return f"{ours / theirs:.2f}" if theirs else "-"


def _costs(results: Results) -> Iterator[Table]:
    rows = [
        [
            f"{case.name}: {side}",
            f"{_mean(scores, 'refused'):.1%}",
            f"{_mean(scores, 'longest_tenth_in_slo'):.0%}",
            milliseconds(_mean(scores, "median_ttft")),
            f"{_mean(scores, 'slices_per_request'):.1f}",
        ]
        for case in cases()
        for side in ("rival", "ours strict", "ours")
        if "ours strict" in case.sides and (scores := results.get(f"{case.name}: {side}"))
    ]
    headings = ["Case", "Refused or failed", "Longest tenth in SLO", "Median TTFT", "Slices a request"]
    if rows:
        yield Table(headings, rows, "Who pays, at each side's own limit")


def _ratios(results: Results) -> Iterator[Plot]:
    series = {}
    for side in ("ours", "ours strict"):
        pairs = (_sides(results, case, side, "rival") for case in cases() if "ours strict" in case.sides)
        series[side.replace("ours", "kvrouter")] = sorted((_mean(b), _mean(a)) for a, b in pairs if a and b)
    if points := series["kvrouter"]:
        series["equal"] = [(rate, rate) for rate, _ in points]
        yield Plot("Goodput on the Mooncake traces", "Best default rival, req/s", "req/s", series)


def _by_policy(results: Results, episode: str) -> dict[str, list[Any]]:
    runs: dict[str, list[Any]] = {}
    for key, result in results.items():
        if key.startswith(episode):
            runs.setdefault(key.removeprefix(episode).partition(",")[0], []).append(result)
    return runs


def _overload(results: Results) -> Iterator[Part]:
    series = {}
    rows = []
    for policy, seeds in _by_policy(results, "overload: ").items():
        minutes = list(zip(*seeds, strict=True))
        shares = [_mean(minute, "attainment") for minute in minutes]
        series[policy] = [(number + 0.5, 100 * share) for number, share in enumerate(shares)]
        during = shares[:OVERLOAD_MINUTES]
        after = shares[OVERLOAD_MINUTES:]
        rows.append([policy, *(f"{share:.1%}" for share in (mean(during), min(during), *after))])
    if rows:
        title = f"In the SLO at twice the rival's limit, for {OVERLOAD_MINUTES} minutes"
        yield Table(["Policy", "During", "Worst minute", "1st minute after", "2nd", "3rd"], rows, title)
        yield Plot("An overload, and its end", "Minute", "In the SLO, %", series)


def _conversation_times(results: Results) -> Iterator[Table]:
    rows = [
        [
            f"{case.name}: {side}",
            _minutes(_mean(scores, "median_seconds"), _mean(scores, "p99_seconds")),
            f"{_mean(scores, 'refused'):.1%}",
            f"{_mean(scores, 'longest_tenth_in_slo'):.0%}",
        ]
        for case in cases()
        for side in case.sides
        if (scores := results.get(f"{case.name}: {side}")) and scores[0].get("median_seconds")
    ]
    headings = ["Case", "Minutes, median and p99", "Turns given up", "Longest tenth in SLO"]
    if rows:
        yield Table(headings, rows, "Whole conversations, at each side's own limit")


def _overloaded_agents(results: Results) -> Iterator[Table]:
    rows = []
    for name, seeds in _by_policy(results, "agents overloaded: ").items():
        waits = [run["first_wait"] for run in seeds]
        times = [run["seconds"] for run in seeds]
        rows.append(
            [
                name,
                f"{_mean(seeds, 'turns_per_second'):.2f}",
                *(
                    f"{_mean(seeds, key):.1%}"
                    for key in ("attainment", "hit_rate", "never_began", "broken_off")
                ),
                f"{_mean(waits, 'p50'):.0f} s, {_mean(waits, 'p99'):.0f} s",
                _minutes(_mean(times, "p50"), _mean(times, "p99")),
            ]
        )
    headings = ["Case", "Turns/s", "In SLO", "Hits", "Never began", "Broken off", "First wait", "Minutes"]
    if rows:
        yield Table(headings, rows, "Coding agents, for an hour at 1.5 times the rival's limit")


def _replacements(results: Results) -> Iterator[Table]:
    rows = [
        [name, *(f"{mean(each):.1%}" for each in zip(*seeds, strict=True))]
        for name, seeds in _by_policy(results, "agents' worker replaced: ").items()
    ]
    if rows:
        yield Table(["Case", "No change", "Replaced"], rows, "In the SLO in the two minutes after a drain")


def _minutes(median_seconds: float, p99_seconds: float) -> str:
    return f"{median_seconds / 60:.1f}, {p99_seconds / 60:.1f}"


def _low_load(results: Results) -> Iterator[Table]:
    if runs := _by_policy(results, "low load: "):
        rows = [[policy, milliseconds(mean(ttfts))] for policy, ttfts in runs.items()]
        yield Table(["Policy", "Mean TTFT"], rows, "At a quarter of the rival's limit")


def _two_nodes(results: Results) -> Iterator[Table]:
    if runs := _by_policy(results, "two nodes: "):
        rows = [
            [name, *(milliseconds(mean(each)) for each in zip(*seeds, strict=True))]
            for name, seeds in runs.items()
        ]
        yield Table(["Pairing", "Mean TTFT", "p90"], rows, "Two nodes, 100 Gbps apart")
