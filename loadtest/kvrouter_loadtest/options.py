"""Flags that the lab's commands share. Imports stay light here, so that `--help` is quick."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvrouter_loadtest.measures import Slo


def positive(text: str) -> float:
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def count(text: str) -> int:
    if not (number := positive(text)).is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(number)


def share(text: str) -> float:
    """0.9, 90 or 90%."""
    number = positive(text.removesuffix("%"))
    number /= 100 if number > 1 or text.endswith("%") else 1
    if number > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is over 100%")
    return number


def rates(text: str) -> list[float]:
    return [positive(word) for word in text.split(",")]


def add_slo_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("SLO")
    for flag, default, text in (
        ("ttft-ms", 3000, "time to the first token"),
        ("ttft-ms-per-token", None, "added to that for each prompt token"),
        ("tpot-ms", 50, "a request's mean time per later token"),
        ("itl-ms", None, "a request's 99th percentile gap between tokens"),
    ):
        text += f" (default: {default or 'none'})"
        group.add_argument(f"--slo-{flag}", type=positive, default=default, metavar="MS", help=text)


def slo_from(args: argparse.Namespace) -> "Slo":
    from kvrouter_loadtest.measures import Slo

    return Slo(
        ttft=args.slo_ttft_ms / 1000,
        ttft_per_token=(args.slo_ttft_ms_per_token or 0) / 1000,
        tpot=args.slo_tpot_ms / 1000,
        itl=(args.slo_itl_ms or math.inf) / 1000,
    )


def slo_flags(slo: "Slo") -> list[str]:
    """The same targets, for `kvrouter serve`."""
    targets = {
        "ttft-ms": slo.ttft,
        "ttft-ms-per-token": slo.ttft_per_token,
        "tpot-ms": slo.tpot,
        "itl-ms": slo.itl,
    }
    return [
        word for name, s in targets.items() if 0 < s < math.inf for word in (f"--slo-{name}", f"{s * 1000:g}")
    ]


def add_output_options(parser: argparse.ArgumentParser, *, report: bool = True) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print JSON instead of tables")
    if report:
        group.add_argument(
            "--report", type=new_file, metavar="FILE.html", help="also write a page with plots"
        )


def new_file(text: str) -> Path:
    """Checked before the work, whose result would otherwise be lost."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise argparse.ArgumentTypeError(f"cannot write {path}: {cause}")
    return path
