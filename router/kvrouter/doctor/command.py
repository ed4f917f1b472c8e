"""`kvrouter doctor`"""

import argparse
import logging

from kvrouter import serve

configure = serve.configure


def run(args: argparse.Namespace) -> int:
    """The status is 1 if a check fails."""
    import uvloop

    from kvrouter.doctor.examination import examine

    settings = serve.read_config(args).first
    logging.disable()  # its findings say the same, with the remedy
    verdicts: list[str] = []

    async def report() -> None:
        async for finding in examine(settings):
            verdicts.append(finding.verdict)
            print(f"{finding.verdict:5}{finding.subject}: {finding.text}", flush=True)
            if finding.remedy:
                print(f"     -> {finding.remedy}")

    uvloop.run(report())
    passed, failed, warned = map(verdicts.count, ("ok", "FAIL", "warn"))
    print(f"\n{passed} passed, {failed} failed, {warned} with a warning")
    return int("FAIL" in verdicts)
