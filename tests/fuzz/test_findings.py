"""The fuzzer's starting inputs, and every input with which it has found a fault."""

from pathlib import Path

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("target", TARGETS)
def test_the_parsers_hold(target):
    found = Path(__file__).parent.glob(f"findings/{target.__name__}-*")
    for data in [*TARGETS[target], *(path.read_bytes() for path in found)]:
        target(data)
