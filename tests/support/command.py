"""Runs a `kvrouter` command for one test, and never lets it outlive that test."""

import argparse
import asyncio
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager

from kvrouter import serve


@asynccontextmanager
async def kvrouter(*flags, **options):
    words = sys.executable, "-m", "kvrouter", *map(str, flags)
    process = await asyncio.create_subprocess_exec(*words, stdout=PIPE, stderr=PIPE, **options)
    try:
        async with asyncio.timeout(60):
            yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


def settings_from(words):
    """What `kvrouter serve` makes of these flags."""
    serve.configure(parser := argparse.ArgumentParser())
    return serve.read_config(parser.parse_args(list(map(str, words)))).first
