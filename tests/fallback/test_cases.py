"""Each `case_*` function in programs/ is one test; a program runs once for all of its cases."""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import environment

PROGRAMS = Path(__file__).parent / "programs"
OLD_PYTHON = os.environ.get("CUDATRIAGE_OLD_PYTHON")
PYTHONS = [
    pytest.param(sys.executable, id="current"),
    pytest.param(
        OLD_PYTHON,
        id="old",
        marks=[
            pytest.mark.slow,
            pytest.mark.skipif(not OLD_PYTHON, reason="CUDATRIAGE_OLD_PYTHON is not set"),
        ],
    ),
]
TWO_RANKS = (
    *("-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
)


def cases(program):
    return re.findall(r"^def (case_\w+)", (PROGRAMS / program).read_text(), re.MULTILINE)


@functools.cache
def run_once(python, program, launcher):
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [python, *launcher, PROGRAMS / "run_cases.py", PROGRAMS / program],
            cwd=folder,
            env=environment(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES=""),
            capture_output=True,
            text=True,
            timeout=300,
        )
        return done, [json.loads(path.read_text()) for path in Path(folder).glob("outcome-*.json")]


def outcomes(python, program, launcher=()):
    """What each process of the program reported."""
    done, reported = run_once(python, program, launcher)
    assert done.returncode == 0, done.stderr
    return reported


def assert_passed(case, processes):
    for process in processes:
        assert process["failures"][case] is None, process["failures"][case]


@pytest.mark.parametrize("case", cases("idioms.py"))
@pytest.mark.parametrize("python", PYTHONS)
def test_idiom(python, case):
    (process,) = outcomes(python, "idioms.py")
    assert_passed(case, [process])


@pytest.mark.slow
@pytest.mark.parametrize("case", cases("frameworks.py"))
def test_framework(case):
    (process,) = outcomes(sys.executable, "frameworks.py")
    assert_passed(case, [process])


@pytest.mark.slow
@pytest.mark.parametrize("case", cases("ranks.py"))
@pytest.mark.parametrize("python", PYTHONS)
def test_two_ranks(python, case):
    first, second = outcomes(python, "ranks.py", TWO_RANKS)
    assert_passed(case, [first, second])
    assert any("gloo" in change for change in first["changes"])


def test_each_change_is_noted_once_and_only_if_used():
    changes = outcomes(sys.executable, "idioms.py")[0]["changes"]
    assert len(changes) == len(set(changes))
    for topic in ("copy", "Pinned", "autocast", "GradScaler", "Checkpoints", "streams", "Random"):
        assert any(topic in change for change in changes), topic
    assert not any("gloo" in change for change in changes)
