"""The line that the manual gives for bash, run in bash."""

import re
import shutil
import subprocess

import pytest

from tests.support import ROOT, environment

MANUAL = (ROOT / "docs" / "reference" / "commands.md").read_text(encoding="utf-8")
# What readline does on Tab: call the registered function, which may ask for file names.
PRESS_TAB = """
compopt() { echo files; }
COMP_WORDS=(cudatriage "$@"); COMP_CWORD=$#
$(complete -p cudatriage | sed -E 's/.*-F ([^ ]+).*/\\1/') cudatriage
echo "${COMPREPLY[@]}"
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        (["re"], ["read", "replay"]),
        (["run", "--device", "c"], ["cuda", "cpu"]),
        (["crash.log", "--form"], ["--format"]),
        (["read", "cra"], ["files"]),
        (["cra"], ["files"]),
    ],
)
def test_completion(typed, offered):
    (line,) = re.findall(r"`(eval [^`]*bash_source[^`]*)`", MANUAL)
    command = ["bash", "-c", line + PRESS_TAB, "bash", *typed]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.stdout.split() == offered, done.stderr
