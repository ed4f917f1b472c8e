"""Runs the router of any checkout, with this environment's dependencies."""

import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

THIS_CHECKOUT = Path(__file__).parents[3]


@contextmanager
def python_of(checkout: Path) -> Iterator[list[str]]:
    """Gives the command of a Python that finds that checkout's code and entry points first."""
    with TemporaryDirectory() as folder:
        register(checkout / "pyproject.toml", Path(folder))
        path = f"{folder}:{checkout}/router:{checkout}/policies"
        yield ["env", f"PYTHONPATH={path}", sys.executable, "-P"]


def register(pyproject: Path, folder: Path) -> None:
    """Writes a project's entry points into a folder, as pip would."""
    project = tomllib.loads(pyproject.read_text())["project"]
    info = folder / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    lines = []
    for group, points in project["entry-points"].items():
        lines.append(f"[{group}]")
        lines += [f"{name} = {target}" for name, target in points.items()]
    (info / "entry_points.txt").write_text("\n".join(lines))
