"""The examples in the manual's pages on reports, run on a log that must not be shared as it is."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT, cudatriage

TOKEN = "hf_" + "Zq7xK2mPv9Lw4Tn8Rb5Yc3Hd6Fg1Js0AeU"
LOG = f"""\
pushing with {TOKEN} for @everyone \x1b]0;retitled\x07 ``` <script>alert(1)</script>
step 1 loss=2.31
step 2 loss=2.27
/pytorch/aten/src/ATen/native/cuda/Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d: \
block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed.
Traceback (most recent call last):
  File "/home/quill/birds/train.py", line 61, in fit
    loss.backward()
RuntimeError: CUDA error: device-side assert triggered
"""


def example(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "crash.log").write_text(LOG, encoding="utf-8")
    for command in example("reports.md", "sh").splitlines():
        done = cudatriage(*shlex.split(command)[1:], cwd=folder)
        assert done.returncode == 1, done.stderr
        assert "\x1b" not in done.stdout
    return folder


@pytest.mark.parametrize("name", ["report.html", "issue.md"])
def test_the_shared_files_keep_the_path_but_not_its_owner_or_the_token(folder, name):
    text = (folder / name).read_text(encoding="utf-8")
    assert "/home/USER/birds/train.py" in text
    assert "pushing with [redacted] for" in text
    assert "quill" not in text
    assert TOKEN not in text


def test_the_log_and_its_saved_report_give_the_same_bytes(folder):
    cudatriage("crash.log", "-o", "second.html", cwd=folder)
    pages = {(folder / f"{name}.html").read_bytes() for name in ("report", "again", "second")}
    assert len(pages) == 1


def test_python_reads_the_saved_report(folder):
    command = [sys.executable, "-c", example("reference/json.md", "python")]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert "label" in done.stdout, done.stderr
