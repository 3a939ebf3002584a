"""Each command, in processes that import torch for themselves, gives what its fork gives.

Most tests fork the command and its job from a server (see forked.py). These show a fork to be a
fair stand-in. The manual's examples, in test_manual.py, also run from end to end.
"""

import json
import os
import sys

import pytest

from tests.rerun.jobs import SHIFTED_LABEL
from tests.simulator import SIMULATOR
from tests.support import FRESH, cudatriage, run_alone, write_script

JOB = SHIFTED_LABEL.replace(
    "torch.manual_seed(0)", "print('tests.preloaded' in __import__('sys').modules)"
)
FACTS = ("op", "index", "value", "limit", "step", "sample")


def outcome(folder, command, fresh):
    """Whether the job was forked, and what the command found."""
    folder.mkdir()
    on_device = command == "watch"
    write_script(folder, JOB.replace(".cuda()", ".to('sim')") if on_device else JOB)
    line = (command, "-o", "report.json", "--", sys.executable, "train.py")
    done = cudatriage(*line, cwd=folder, env=SIMULATOR if on_device else None, fresh=fresh)
    report = json.loads((folder / "report.json").read_text(encoding="utf-8"))
    found = {
        "status": done.returncode,
        "verdict": report["verdict"],
        "warnings": report["warnings"],
        "attempts": [(each["kind"], each["outcome"]) for each in report["attempts"]],
        "cause": report["events"][0]["causes"][0]["id"],
        **{name: report["pinpoint"][name] for name in FACTS},
    }
    return done.stdout == "True\n", found


@pytest.mark.skipif(FRESH in os.environ, reason=f"{FRESH} is set, so nothing is forked")
@pytest.mark.parametrize("command", ["run", "scan", "watch"])
def test_a_fresh_job_and_a_forked_one_are_diagnosed_alike(tmp_path, command):
    was_forked, found = outcome(tmp_path / "fresh", command, fresh=True)
    assert (was_forked, found["status"], found["value"], found["sample"]) == (False, 1, -1, 13)
    assert outcome(tmp_path / "forked", command, fresh=False) == (True, found)


def test_a_forked_script_ends_as_python_does(tmp_path):
    source = """
        import atexit, os, threading, torch
        left_open = open("left-open", "w")
        left_open.write("flushed")
        atexit.register(print, "exit handler")
        threading.Timer(0.1, print, ["thread"]).start()
        raise KeyError(os.getcwd())
    """
    done = run_alone(write_script(tmp_path, source))
    assert (done.returncode, done.stdout) == (1, "thread\nexit handler\n")
    assert done.stderr.splitlines()[1].endswith('train.py", line 6, in <module>')
    assert done.stderr.endswith(f"KeyError: {os.path.realpath(tmp_path)!r}\n")
    assert (tmp_path / "left-open").read_text() == "flushed"
