"""Triton's real launches, which the simulated device cannot stand in for."""

import pytest

from tests.probe.jobs import PRELUDE
from tests.support import run_script
from tests.triton_kernels.test_interpreted import IMPORT_KERNELS, line_of, needs

pytestmark = [pytest.mark.gpu, needs("triton")]
LOOKUPS = """
ids, table = torch.arange(400) % 5, torch.rand(5, 3).cuda()
ids[301] = {value}
for (batch,) in DataLoader(TensorDataset(ids), 4):
    out = torch.empty(4, 3).cuda()
    kernels.lookup[(4,)](batch.cuda(), table, out, 3, 3)
    assert torch.equal(out, table[batch] * (batch >= 0).cuda()[:, None])
"""


def test_a_launch_that_kills_the_device_is_pinpointed_in_one_attempt(tmp_path):
    _, report = run_script(tmp_path, PRELUDE + IMPORT_KERNELS + LOOKUPS.format(value=4 * 10**9))
    found = report["pinpoint"]
    assert (found["value"], found["sample"], len(report["attempts"])) == (4 * 10**9, 301, 1)
    assert found["kernel"]["line"] == line_of("lookup")


def test_a_healthy_but_unusual_batch_is_left_alone(tmp_path):
    done, report = run_script(tmp_path, PRELUDE + IMPORT_KERNELS + LOOKUPS.format(value=-1))
    assert (done.returncode, report["pinpoint"]) == (0, None)
    assert "did not stop it" not in done.stderr
