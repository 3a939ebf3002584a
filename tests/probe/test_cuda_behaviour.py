"""What differs on a real GPU machine, where that can be shown with no GPU.

Whole jobs that need a device are in tests/gpu/test_jobs.py.
"""

import shutil
import subprocess
import types

import pytest
import torch

from cudatriage import DeviceAssertError, guard
from cudatriage.probe import torch_compat
from cudatriage.probe.checks import op_rules
from cudatriage.probe.startup import device
from tests.probe.jobs import probe, trace

TABLE, FAR = torch.zeros(2, 3), torch.full((2, 3), 9)
DRIVER = """
int cuInit(unsigned flags) { return FAILURE; }
int cuDeviceGetCount(int *count) { *count = COUNT; return 0; }
"""


def test_a_sharded_weights_nan_gradient_has_its_line(tmp_path):
    source = """
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        net = fully_shard(nn.Linear(2, 2, bias=False), mesh=dist.init_device_mesh("cpu", (1,)))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        rows = torch.ones(60, 2)
        rows[41] = 0
        for x in DataLoader(rows, 2):
            length = net(x).square().sum(1).sqrt()  # origin
            loss = F.binary_cross_entropy(length.sigmoid(), torch.ones(2))
            optimizer.zero_grad(); loss.backward(); optimizer.step()
    """
    job = trace(tmp_path, source)
    origin = job.pinpoint.origin
    assert (origin.line, origin.backward) == (job.line("origin"), True)
    assert "learning rate" not in job.cause.fix


@pytest.mark.parametrize(
    "loss", ["F.multi_margin_loss(net(x), y[:, 0])", "F.multilabel_margin_loss(net(x), y)"]
)
def test_keep_going_replaces_a_margin_losss_target_in_backward_too(tmp_path, loss):
    source = f"""
        labels = torch.zeros(8, 3, dtype=torch.long)
        labels[[2, 7], 0] = 5
        net = nn.Linear(2, 3)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for x, y in DataLoader(TensorDataset(torch.rand(8, 2), labels), 2):
            {loss}.backward()
            optimizer.step()
    """
    audit = probe(tmp_path, source, keep_going=True).audit
    assert (audit.samples, audit.violations) == ((2, 7), 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda: TABLE.gather(1, FAR[0]),
        lambda: TABLE.gather(1, FAR.repeat(2, 1)),
        lambda: TABLE.scatter(1, FAR, TABLE[:, :1]),
        lambda: TABLE.scatter_add(1, FAR, TABLE.double()),
        lambda: torch.multinomial(-torch.ones(2, 2, 2), 1),
        lambda: torch.multinomial(-torch.ones(2), 3),
    ],
)
def test_a_wrong_shape_or_type_gets_torchs_own_error_first(call):
    with pytest.raises(RuntimeError) as plain:
        call()
    with pytest.raises(RuntimeError) as guarded, guard():
        call()
    assert (guarded.type, str(guarded.value)) == (plain.type, str(plain.value))


def test_groups_must_be_aligned_only_for_the_kernel_that_asserts_it(monkeypatch):
    left, right = torch.ones(8, 32).bfloat16(), torch.ones(32, 8).bfloat16()

    def multiply(*ends):
        with guard():
            return torch._grouped_mm(left, right, torch.tensor(ends, dtype=torch.int32))[:, 0, 0]

    assert multiply(12, 32).tolist() == [12, 20]
    monkeypatch.setattr(op_rules, "_runs_cutlass", lambda left: True)
    assert multiply(8, 32).tolist() == [8, 24]
    with pytest.raises(DeviceAssertError, match=r"is 12, .* multiples of 8"):
        multiply(12, 32)


@pytest.mark.parametrize(
    ("data", "scale", "ends", "bad"),
    [
        (torch.float8_e4m3fn, torch.float8_e8m0fnu, [32, 48, 128], [False, True, False]),
        (torch.float4_e2m1fn_x2, torch.float8_e4m3fn, [16, 48, 56], [False, False, True]),
    ],
)
def test_no_group_may_split_a_block_of_scales(data, scale, ends, bad):
    """The CPU has no kernel for these, so the rule is asked directly."""
    given = types.SimpleNamespace(
        self=torch.empty(8, 128, dtype=data),
        mat2=torch.empty(128, 8, dtype=data),
        scale_a=[torch.empty(8, 4, dtype=scale)],
        offs=torch.tensor(ends),
    )
    *_, alignment = op_rules._grouped_mm(given)
    assert alignment.bad.tolist() == bad


@pytest.fixture
def no_nvml(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch_compat, "count_gpus_by_nvml", lambda: -1)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("failure", "count", "seen"), [(0, 2, "cuda"), (0, 0, None), (35, 2, None)]
)
def test_without_nvml_the_driver_is_asked_in_another_process(
    tmp_path, monkeypatch, no_nvml, failure, count, seen
):
    library, values = tmp_path / "libcuda.so.1", [f"-DFAILURE={failure}", f"-DCOUNT={count}"]
    build = ["cc", "-shared", "-fPIC", *values, "-o", library, "-xc", "-"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))  # which only a new process reads
    assert device.accelerator() == seen


def test_a_mig_slice_is_a_gpu(monkeypatch, no_nvml):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-0f3c")
    assert device.accelerator() == "cuda"
