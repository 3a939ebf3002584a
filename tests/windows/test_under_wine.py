"""Windows' own Python and torch under Wine, from a venv, in a folder with a space in its name."""

import contextlib
import csv
import json
import os
import pty
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests.rerun.jobs import SHIFTED_LABEL
from tests.support import ROOT, write_script

HOME = os.environ.get("CUDATRIAGE_WINE", "")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not HOME, reason="CUDATRIAGE_WINE names no folder from set_up_wine.sh"),
]


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


class Windows:
    def __init__(self, folder):
        self.folder, python = folder, Path(HOME, "python")
        self.variables = {
            **{name: text for name, text in os.environ.items() if not name.startswith("PYTHON")},
            "WINEPREFIX": f"{HOME}/prefix",
            "WINEPATH": f"{on_windows(python)};{on_windows(python / 'Library/bin')}",
            "WINEDEBUG": "-all",
            "LC_ALL": "C.UTF-8",
            # These fill gaps in Wine 8, for OpenMP, NumPy and exceptions in C++.
            "KMP_AFFINITY": "disabled",
            "WINEDLLOVERRIDES": "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b",
        }

    def _start(self, line, **streams):
        script = (
            f'@echo off\ncall "..\\my venv\\Scripts\\activate.bat"\n{line}\nexit /b %errorlevel%\n'
        )
        (self.folder / "typed.bat").write_text(script, newline="\r\n")
        command = ["wine", "cmd", "/c", "typed.bat"]
        return subprocess.Popen(command, cwd=self.folder, env=self.variables, **streams)

    def type(self, line):
        """The status and the output of a line that is typed into cmd."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with self._start(line, **pipes) as shell:
            output = shell.communicate(timeout=200)[0]
        return shell.returncode, output.decode(errors="replace")

    def type_at_console(self, line):
        ours, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        with self._start(line, **streams) as shell, open(ours, "rb", buffering=0) as screen:
            os.close(theirs)
            os.set_blocking(ours, False)
            shown = b""
            while shell.poll() is None:
                with contextlib.suppress(OSError):
                    shown += screen.read(4096) or b""
                time.sleep(0.01)
        return shell.returncode, shown.decode(errors="replace")

    def report(self, command, job="python train.py"):
        status, output = self.type(f"python -m cudatriage {command} -o report.json -- {job}")
        assert (self.folder / "report.json").exists(), output
        return status, json.loads((self.folder / "report.json").read_bytes())


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    top = tmp_path_factory.mktemp("on windows")
    (top / "set up").mkdir()
    status, output = Windows(top / "set up").type(
        'python -m venv --without-pip --system-site-packages "..\\my venv"'
    )
    assert status == 0, output
    site = top / "my venv/Lib/site-packages"
    shutil.copytree(ROOT / "cudatriage", site / "cudatriage")
    shutil.copytree(ROOT / "signatures", site / "cudatriage/signatures")
    (site / "only_in_the_venv.py").touch()
    return top


@pytest.fixture
def windows(installed, request):
    (installed / request.node.name).mkdir()
    return Windows(installed / request.node.name)


def test_a_log_is_read_and_the_command_that_it_gives_works(windows):
    log = (ROOT / "sample_logs/synthetic-class-target.log").read_text()
    script = windows.folder / "R&D (old).py"
    script.write_text("import sys; print('ran', sys.argv[0].rpartition(chr(92))[2])")
    text = log.replace("python train.py", f"python '{on_windows(script)}'")
    (windows.folder / "crash.log").write_text(text, "utf-16", newline="\r\n")
    assert windows.type("python -m cudatriage crash.log -o report.json")[0] == 1
    report = json.loads((windows.folder / "report.json").read_bytes())
    assert (report["events"][0]["family"], report["events"][0]["count"]) == ("class-target", 256)
    assert "ran R&D (old).py" in windows.type(f"python -m {report['next_step']['command']}")[1]


WRITES = """
import os, subprocess, sys, torch, only_in_the_venv
subprocess.run([sys.executable, "-c", "pass"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
print("hidden:", os.environ.get("CUDA_VISIBLE_DEVICES"), file=sys.stderr)
torch.save(torch.ones(1), "model.pt")
with open("scores.csv", "a") as rows: rows.write("new")
with open("next.txt", "w") as text: text.write("new")
os.replace("next.txt", "notes.txt")
os.remove("old.txt")
"""
FILES = dict.fromkeys(("model.pt", "scores.csv", "notes.txt", "old.txt"), "original")


def lay_out(folder):
    for name, text in FILES.items():
        (folder / name).write_text(text)
    write_script(folder, WRITES + SHIFTED_LABEL)


def test_a_rerun_finds_the_sample_and_its_writes_are_undone(windows):
    lay_out(windows.folder)
    status, report = windows.report("run --device cpu")
    found = report["pinpoint"]
    assert (status, found["value"], found["sample"], found["origin"]["op"]) == (1, -1, 13, "sub")
    assert {name: (windows.folder / name).read_text() for name in FILES} == FILES
    assert {change["outcome"] for change in report["files"]} == {"undone"}
    assert "hidden: -1" in report["excerpt"]
    status, output = windows.type(f'python -m cudatriage replay "{found["capsule"]}"')
    assert (status, output.startswith("A label is -1")) == (1, True), output


def test_a_scan_lists_the_sample_and_undoes_a_batch_file(windows):
    lay_out(windows.folder)
    (windows.folder / "best.pt").write_text("original")
    (windows.folder / "job.bat").write_text("del best.pt\npython train.py\n", newline="\r\n")
    status, report = windows.report("scan -o bad.csv", "job.bat")
    assert (status, report["audit"]["samples"], report["audit"]["complete"]) == (1, [13], True)
    rows = csv.DictReader((windows.folder / "bad.csv").read_text("utf-8-sig").splitlines())
    assert [row["value"] for row in rows] == ["-1"]
    assert {(windows.folder / name).read_text() for name in [*FILES, "best.pt"]} == {"original"}


def test_watch_lets_a_job_print_any_character_to_a_console(windows):
    write_script(windows.folder, "print('saved \\u2713')" + SHIFTED_LABEL)
    line = "python -m cudatriage watch --device cpu -o report.json -- python train.py"
    status, shown = windows.type_at_console(line)
    report = json.loads((windows.folder / "report.json").read_bytes())
    assert (status, report["pinpoint"]["sample"], "✓" in shown) == (1, 13, True)
