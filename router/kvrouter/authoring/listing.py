"""`kvrouter policies`"""

import argparse
import inspect
from importlib.metadata import entry_points

from kvrouter.errors import InputError
from kvrouter.plugins import find_policy, policy_options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Pick one with --policy, and set its options with --policy-options, in serve or in simulate."
    )


def run(args: argparse.Namespace) -> int:
    for name in sorted(entry_points(group="kvrouter.policies").names):
        try:
            kind = find_policy(name)
        except InputError as error:
            print(f"{name:18}{error}")
            continue
        summary, _, _ = inspect.cleandoc(kind.__doc__ or "").partition("\n")
        print(f"{name:18}{summary}")
        for option in policy_options(kind).values():
            print(f"{'':20}{option}")
    return 0
