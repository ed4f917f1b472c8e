"""`kvrouter doctor`"""

import argparse
import logging
from collections import Counter

from kvrouter import serve

configure = serve.configure


def run(args: argparse.Namespace) -> int:
    """The status is 1 if a check fails."""
    import uvloop

    from kvrouter.doctor.examination import examine

    settings = serve.read_config(args).first
    logging.disable()  # its findings say the same, with the remedy
    verdicts: Counter[str] = Counter()

    async def report() -> None:
        async for finding in examine(settings):
            verdicts[finding.verdict] += 1
            print(f"{finding.verdict:5}{finding.subject}: {finding.text}", flush=True)
            if finding.remedy:
                print(f"     -> {finding.remedy}")

    uvloop.run(report())
    print(f"\n{verdicts['ok']} passed, {verdicts['FAIL']} failed, {verdicts['warn']} with a warning")
    return int("FAIL" in verdicts)
