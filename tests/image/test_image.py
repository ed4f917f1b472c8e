"""The Dockerfile's COPY and install lines, replayed in an empty environment of the image's Python."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import RouterProcess
from tests.support.stage import CHAT, chat

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "config/docker/Dockerfile").read_text()

IMPORT_ALL = """
import importlib, pkgutil
for name in ("kvrouter", "kvrouter_policies", "kvrouter_loadtest"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        if not module.name.endswith("__main__"):
            print(importlib.import_module(module.name).__file__)
"""

pytestmark = pytest.mark.xdist_group("image")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The folder that stands for the image's root."""
    assert f"FROM python:3.{sys.version_info.minor}-" in DOCKERFILE, "run this with `./run test-lowest`"
    image = tmp_path_factory.mktemp("image")
    for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.MULTILINE):
        *sources, target = line.split()
        target = image / target.lstrip("/")
        target.mkdir(parents=True, exist_ok=True)
        for source in sources:
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, target, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / source, target)

    (install,) = re.findall(r"^RUN (pip install .*?) &&", DOCKERFILE, re.MULTILINE)
    words = [word.replace("/src", f"{image}/src") for word in shlex.split(install)]
    subprocess.run([sys.executable, "-m", "venv", image], check=True)
    subprocess.run([image / "bin/python", "-m", *words, "--quiet", "--no-compile"], check=True)
    shutil.rmtree(image / "src")
    return image


def test_every_module_finds_what_it_imports(image):
    """Some are imported only when a flag asks for them."""
    output = subprocess.check_output([image / "bin/python", "-I", "-c", IMPORT_ALL], text=True)
    assert os.path.commonpath(output.splitlines()).startswith(str(image / "lib"))


def test_the_benchmarks_are_not_installed(image):
    (record,) = image.glob("lib/*/site-packages/kvrouter-*.dist-info/RECORD")
    files = record.read_text()
    assert "kvrouter_loadtest/bench/routers.py" in files
    assert "benchmark" not in files


async def test_it_serves_with_redis_spans_and_the_dashboard(image, stage, redis, tmp_path):
    async def collects(exchange):
        exchange.reply(b"")

    worker = await stage.worker()
    collector = await stage.worker(collects)
    flags = "--redis-url", redis.url, "--otlp-traces-endpoint", f"{collector.url}/v1/traces"
    router = await RouterProcess(stage.stack, tmp_path, [worker], *flags).start([image / "bin/kvrouter"])
    assert (await router.post(CHAT, json=chat())).status_code == 200
    assert "<script" in (await router.get(router.operator_url)).text
    await router.reaches(1, "kvrouter_redis_up")
    router.process.terminate()
    await router.process.wait()
    assert [seen.target for seen in collector.requests] == ["/v1/traces"]
