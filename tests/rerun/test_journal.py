"""The journal against random file calls, and the reading of a wrapper script."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from cudatriage.probe.files.advance_copies import MOST_TARGET_FILES, changes_by
from cudatriage.runner.file_listener import SWITCH, is_available
from tests.support import cudatriage


@pytest.mark.parametrize(
    ("first", "last", "heard_by"),
    [
        (0, 60, "python"),
        (300, 330, "listener"),
        pytest.param(60, 300, "python", marks=pytest.mark.slow),
        pytest.param(330, 400, "listener", marks=pytest.mark.slow),
    ],
)
def test_any_file_calls_once_undone_leave_the_tree_as_it_was(tmp_path, first, last, heard_by):
    if heard_by == "listener" and not is_available():
        pytest.skip("this system has no seccomp notifications")
    program = Path(__file__).with_name("random_file_calls.py")
    command = [sys.executable, program, tmp_path, str(first), str(last), heard_by]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "done\n", done.stderr


@pytest.mark.parametrize(
    ("script", "paths"),
    [
        ('OUT=runs/a; rm -rf "$OUT"; python t.py --data big > "$OUT.log"', "runs/a runs/a.log"),
        ("cd sub && cp -r /data/big ${TO:-copy} 2>&1 | tee -a log", "sub/copy sub/log"),
        ("export D=$HOME/x\nif true; then mv a \\\n $D; fi # rm b", "a /home/me/x"),
        ("bash -c 'gzip \"my file\"'; ffmpeg -i a.mp4; tar -czf all.tgz data", "my_file all.tgz"),
        ("echo 'rm a'; cat b; convert --output=c d", "c"),
    ],
)
def test_the_paths_that_a_script_changes(script, paths):
    found = changes_by(["sh", "-c", script], "/job", {"HOME": "/home/me"}).paths
    assert list(found) == [os.path.join("/job", p.replace("_", " ")) for p in paths.split()]


def test_any_text_can_be_read_as_a_script(tmp_path):
    chance = random.Random(0)
    pieces = [*"\"'`$(){}<>|&;=\\\n #*", "rm", "cp", "cd", "bash", "-c", " ", "a"]
    for _ in range(2000):
        text = "".join(chance.choices(pieces, k=12))
        assert all(map(os.path.isabs, changes_by(["sh", "-c", text], str(tmp_path), {}).paths))


@pytest.mark.slow
def test_with_no_listener_a_wrapper_whose_target_cannot_be_copied_is_not_started(tmp_path):
    (tmp_path / "many").mkdir()
    for number in range(MOST_TARGET_FILES):
        (tmp_path / f"many/{number}").touch()
    done = cudatriage("scan", "sh", "-c", "rm -r many", cwd=tmp_path, env={SWITCH: "0"})
    assert (done.returncode, len(os.listdir(tmp_path / "many"))) == (125, MOST_TARGET_FILES)
    assert f"it changes {tmp_path / 'many'}, of which no copy can be kept" in done.stderr
