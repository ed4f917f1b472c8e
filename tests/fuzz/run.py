"""Fuzzes one parser with atheris. Further arguments go to libFuzzer, such as -max_total_time=60."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

with atheris.instrument_imports(include=["kvrouter"]):
    from tests.fuzz.targets import TARGETS

FINDINGS = Path(__file__).parent / "findings"

targets = {target.__name__: target for target in TARGETS}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target", choices=targets)
args, rest = parser.parse_known_args()
with TemporaryDirectory() as corpus:
    for number, seed in enumerate(TARGETS[targets[args.target]]):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], corpus, f"-artifact_prefix={FINDINGS / args.target}-", *rest], targets[args.target]
    )
    atheris.Fuzz()
