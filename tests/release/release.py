"""Release 45df7e2: its source, from git's history, and what was frozen of it."""

import subprocess
from pathlib import Path

from benchmarks.cpu.checkout import register
from tests.support.stage import ids

COMMIT = "45df7e2"
FROZEN = Path(__file__).parent / "frozen"
ROOT = Path(__file__).parents[2]

# The prompts of the frozen index, by how their blocks are held. Each has 10 blocks and one more token.
PROMPTS = {
    name: ids(161, seed)
    for seed, name in enumerate(("gpu", "cpu", "storage", "anchored", "modelled", "salted", "adapter"), 1)
}


def unpack(folder):
    """Returns the folders that make Python run that release."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise RuntimeError(
            f"These tests need commit {COMMIT}; in a shallow clone, run `git fetch --unshallow`. "
            f"git said: {archive.stderr.decode()}"
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    register(folder / "pyproject.toml", folder)
    return [folder, folder / "router", folder / "policies", folder / "loadtest"]


async def admin_workers(router):
    """By URL."""
    reply = await router.get(f"{router.operator_url}/admin/workers")
    return {worker["url"]: worker for worker in reply.json()["workers"]}


async def cached_tokens(router, worker, prompt, **fields):
    """What the router takes that worker to have of the prompt, on its GPU."""
    url = f"{router.operator_url}/admin/dry-run?path=/v1/completions"
    reply = await router.post(url, json={"model": "m", "prompt": prompt, **fields})
    (candidate,) = [each for each in reply.json()["candidates"] if each["worker"] == worker.url]
    return candidate["cached_tokens"]
