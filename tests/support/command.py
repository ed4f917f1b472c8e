"""Runs a `kvrouter` command for one test, and never lets it outlive that test."""

import asyncio
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager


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
