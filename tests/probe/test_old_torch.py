"""The probe's promise to older jobs: Python 3.9, torch 2.1, none of our dependencies."""

import json
import os
import subprocess

import pytest

from tests.support import ROOT, cudatriage, run_script

OLD_PYTHON = os.environ.get("CUDATRIAGE_OLD_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not OLD_PYTHON, reason="CUDATRIAGE_OLD_PYTHON is not set"),
]

EVERY_CASE = """
import json, sys, torch
sys.path.append("cudatriage")
from probe import api
from tests.probe.op_cases import BAD, VALID, outcome
wanted = {**BAD, **dict.fromkeys(VALID)}
wrong = {case: got for case in wanted if (got := outcome(api, case)) != wanted[case]}
with torch.inference_mode():
    wrong.update({case: got for case in BAD if (got := outcome(api, case)) != BAD[case]})
print(json.dumps(wrong))
"""

NAN_FROM_BACKWARD = """
    import torch
    from torch.utils.data import DataLoader, TensorDataset
    torch.manual_seed(0)
    x = torch.rand(32, 3) + 1
    x[21] = 0
    model = torch.nn.Linear(3, 4, bias=False).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for (rows,) in DataLoader(TensorDataset(x), 4, num_workers=1):
        length = model(rows.cuda()).square().sum(1).sqrt()
        loss = torch.nn.functional.binary_cross_entropy(length.tanh(), torch.ones(4).cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def test_every_check():
    command = [OLD_PYTHON, "-B", "-c", EVERY_CASE]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {}


def test_sample_origin_and_replay(tmp_path):
    found = run_script(tmp_path, NAN_FROM_BACKWARD, python=OLD_PYTHON)[1]["pinpoint"]
    assert (found["value"], found["step"], found["sample"]) == ("nan", 6, 21)
    assert (found["origin"]["line"], found["origin"]["op"]) == (9, "sqrt")
    assert cudatriage("replay", found["capsule"], "--python", OLD_PYTHON).returncode == 1


def test_a_compiled_lookup_is_checked(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "net = torch.compile(torch.nn.Sequential(torch.nn.Embedding(9, 2)), backend='eager')\n"
        "for ids in torch.utils.data.DataLoader([*range(9), 3, 12, 4], 3): net(ids)\n"
    )
    cudatriage("watch", "-o", "out.json", "--", OLD_PYTHON, "train.py", cwd=tmp_path)
    found = json.loads((tmp_path / "out.json").read_text())["pinpoint"]
    assert (found["value"], found["sample"], found["step"]) == (12, 10, None)
