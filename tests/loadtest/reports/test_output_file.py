"""What the commands may write over, and what becomes of a result when a write fails.

No test here gets as far as a connection, and the URL `unused://` could not make one.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvrouter import cli
from kvrouter.errors import InputError
from kvrouter.telemetry.trace_file import open_trace
from kvrouter_loadtest.commands.options.common import REPORT
from kvrouter_loadtest.engine.calibration.file import PROFILE
from kvrouter_loadtest.reports.output import emit
from kvrouter_loadtest.reports.output_file import OutputFile

TRACE = b'{"timestamp":0,"input_length":9,"output_length":1,"hash_ids":[1]}\n'
# How the reports of release 45df7e2 open.
OLD_REPORT = (
    b'<!doctype html><html lang="en"><meta charset="utf-8">'
    b'<meta name="viewport" content="width=device-width, initial-scale=1"><title>Trace t</title><style>\n'
    b"body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: #f4f6f8;\n"
)
OLD_PROFILE = Path(__file__).parents[2] / "release/frozen/profile.json"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.jsonl").write_bytes(TRACE)


def analyze(*flags, **options):
    command = [sys.executable, "-Bm", "kvrouter", "analyze", "t.jsonl", *flags]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(command, timeout=60, **options)


def report(name):
    return OutputFile(Path(name), REPORT)


@pytest.mark.parametrize(
    "words",
    [
        "analyze t.jsonl --report t.jsonl",
        "analyze t.jsonl --report soft",
        "simulate --trace t.jsonl --report hard",
        "plan --profile profile.json --report profile.json",
        "bench unused:// --report mine.html",
        "calibrate unused:// --output t.jsonl",
        "calibrate unused:// --output old.html",
    ],
)
def test_another_kind_of_file_is_refused_before_any_work(words, capsys):
    os.symlink("t.jsonl", "soft")
    os.link("t.jsonl", "hard")
    shutil.copy(OLD_PROFILE, "profile.json")
    Path("mine.html").write_text('<!doctype html><html lang="en"><meta charset="utf-8"><p>Mine')
    Path("old.html").write_bytes(OLD_REPORT)
    with pytest.raises(SystemExit):
        cli.parse(words.split())
    assert "it holds something other than" in capsys.readouterr().err


def test_the_default_profile_is_guarded_too(capsys):
    Path("profile.json").write_text('{"version": 1, "name": "mine"}')
    with pytest.raises(SystemExit):
        cli.parse(["calibrate", "unused://"])
    assert "other than a calibrated profile" in capsys.readouterr().err
    assert PROFILE.recognizes(OLD_PROFILE.read_bytes())


def test_two_outputs_cannot_share_a_file():
    args = cli.parse(["calibrate", "unused://", "--report", "./profile.json"])
    with pytest.raises(InputError, match="the same file"):
        args.run(args)


def test_a_recording_is_safe_before_its_first_line():
    recording = open_trace("live.jsonl")
    with pytest.raises(InputError, match="another program is writing"):
        report("live.jsonl").check()
    recording.close()


@pytest.mark.parametrize("old", [OLD_REPORT, b""])
def test_a_replaced_file_keeps_its_mode_and_its_links(old):
    Path("page.html").write_bytes(old)
    os.chmod("page.html", 0o640)
    os.symlink("page.html", "latest")
    report("latest").write(b"new")
    assert Path("latest").is_symlink() and Path("page.html").read_bytes() == b"new"
    assert os.stat("page.html").st_mode & 0o777 == 0o640
    report("fresh.html").write(b"new")
    assert os.stat("fresh.html").st_mode == os.stat("t.jsonl").st_mode


def test_a_pipe_stays_a_pipe():
    os.mkfifo("pipe")
    report("pipe").check()
    with ThreadPoolExecutor() as pool:
        read = pool.submit(Path("pipe").read_bytes)
        report("pipe").write(b"page")
    assert read.result() == b"page" and Path("pipe").is_fifo()


def test_a_report_on_stdout_comes_alone_and_is_added_to_a_log():
    Path("log").write_bytes(b"earlier\n")
    with open("log", "ab") as log:
        result = analyze("--report", "/dev/stdout", stdout=log)
    written = Path("log").read_bytes()
    assert written.startswith(b"earlier\n<!doctype html>") and written.endswith(b"</html>")
    assert result.returncode == 0 and b"1 request at one instant" in result.stderr


def test_a_full_disk_keeps_the_old_report_and_the_result_is_printed():
    Path("page.html").write_bytes(OLD_REPORT)

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    result = analyze("--json", "--report", "page.html", preexec_fn=fill_the_disk)
    assert result.returncode == 2 and b"cannot write page.html" in result.stderr
    assert json.loads(result.stdout)["requests"] == 1
    assert Path("page.html").read_bytes() == OLD_REPORT
    assert sorted(os.listdir()) == ["page.html", "t.jsonl"]


def test_a_full_stdout_loses_neither_the_result_nor_the_report():
    with open("/dev/full", "wb") as full:
        result = analyze("--json", "--report", "page.html", stdout=full)
    assert result.returncode == 2 and b'"requests": 1' in result.stderr and b"Traceback" not in result.stderr
    assert Path("page.html").read_text().endswith("</html>")


def test_a_result_whose_place_was_taken_meanwhile_is_saved_elsewhere(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    args = cli.parse(["calibrate", "unused://", "--report", "page.html"])
    Path("profile.json").write_text("mine")
    with pytest.raises(InputError, match=r"The result is in .*kvrouter-.*json instead"):
        emit(args, "Title", {}, ["figures"], {args.output: b"measured"})
    (spare,) = tmp_path.glob("kvrouter-*.json")
    assert (spare.read_text(), Path("profile.json").read_text()) == ("measured", "mine")
    assert "figures" in capsys.readouterr().out and "figures" in Path("page.html").read_text()
