"""kvrouter is not on PyPI, so an installer that is given its name finds nothing, or a stranger's package."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.support.command import kvrouter

ROOT = Path(__file__).parents[2]
# These quote the fault.
EXEMPT = ("tests/release/frozen/", "tests/command/test_installing.py")

# The bare name: no part of a path or of a longer name, and with no URL after it.
NAME = r"(?<![\w./=-])kvrouter(?![\w/-]|\.\w|(\[[\w, -]*\])? *@)"
INSTALLER = r"\b(pip[3x]?|uv|uv tool|poetry|pdm|pipenv) (install|download|wheel|add|run)\b|\buvx\b"
BY_NAME = re.compile(
    "|".join(
        [
            rf"({INSTALLER})(?! --from)( +[^\s`;&|#]+)*? +['\"]?{NAME}",
            rf"{NAME}(\[[\w, -]+\]| ?[<>=~]= ?\d)",
            rf"(dependencies|requires) *= *\[[^]]*['\"]{NAME}",
            r"pypi\.org/project/kvrouter",
        ]
    ),
    re.IGNORECASE,
)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("pip install kvrouter", True),
        ("Run pip3 install -U pytest kvrouter.", True),
        ("pip install 'kvrouter[otel]'", True),
        ("uvx kvrouter demo", True),
        ("uv tool install kvrouter", True),
        ('dependencies = [\n    "rich",\n    "kvrouter",\n]', True),
        ('"kvrouter[otel]",', True),
        ("kvrouter>=0.1", True),
        ('pip install ".[otel]"', False),
        ("pip install ./kvrouter", False),
        ("pip install . && kvrouter demo", False),
        ("`pip install .` gives the command kvrouter", False),
        ("pip install 'kvrouter[otel] @ git+file:///src'", False),
    ],
)
def test_the_scan_tells_a_name_from_a_path(text, found):
    assert bool(BY_NAME.search(text)) == found


def test_no_tracked_file_installs_it_by_name():
    names = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    assert "README.md" in names
    found = [
        (name, match[0])
        for name in names
        if not name.startswith(EXEMPT)
        for match in BY_NAME.finditer((ROOT / name).read_text(errors="replace"))
    ]
    assert found == []


def test_no_extra_refers_to_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [each for extra in project["optional-dependencies"].values() for each in extra]
    assert [each for each in requirements if re.match(NAME, each)] == []


async def test_a_new_policy_depends_on_nothing(tmp_path):
    async with kvrouter("new-policy", "gentle", cwd=tmp_path) as process:
        assert await process.wait() == 0
    assert "dependencies" not in tomllib.loads((tmp_path / "gentle/pyproject.toml").read_text())["project"]
