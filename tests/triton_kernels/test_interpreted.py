"""Triton kernels in the real interpreter, with our checks."""

import importlib.util
import json
import textwrap
from pathlib import Path

import pytest

from tests.probe.jobs import PRELUDE, probe
from tests.simulator import SIMULATOR
from tests.support import cudatriage, run_script, write_script


def needs(package):
    missing = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(missing, reason=f"needs {package}, which is built only for Linux")


pytestmark = needs("triton")
KERNELS = Path(__file__).with_name("kernels.py")
IMPORT_KERNELS = f"import sys; sys.path.insert(0, {str(KERNELS.parent)!r}); import kernels\n"
EVERY_CASE = f"""
import json, pathlib, triton
from cudatriage.probe.triton_kernels.launches import HostLaunches
HostLaunches(print).install(triton)
{IMPORT_KERNELS}
results = {{}}
for name, case in kernels.CASES.items():
    try:
        torch.testing.assert_close(*case())
        results[name] = "as torch"
    except Exception as error:
        results[name] = getattr(error, "finding", None) or repr(error)
pathlib.Path(__file__).with_name("results.json").write_text(json.dumps(results))
"""
# Sample 21 has the id 0, which the loop turns into -2.
SHIFTED_IDS = """
ids = torch.arange(40) % 5 + 2
ids[21] = 0
table = torch.rand(5, 3).cuda()
for (batch,) in DataLoader(TensorDataset(ids), 4):
    rows = batch.cuda() - 2  # origin
    kernels.lookup[(4,)](rows, table, torch.empty(4, 3).cuda(), 3, 3)  # site
"""


def line_of(marker):
    lines = KERNELS.read_text().splitlines()
    return next(n for n, text in enumerate(lines, 1) if text.endswith(f"# {marker}"))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    probe(folder, EVERY_CASE)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(
    "name",
    """masked_lanes strided_view beyond_a_view table_of_pointers padded_descriptor assert_left_out
    tuned_bfloat16 as_an_op wide_offsets loops_in_a_closure""".split(),
)
def test_a_healthy_kernel_gives_what_torch_does(results, name):
    assert results[name] == "as torch"


@pytest.mark.parametrize(
    ("name", "access", "integer"),
    [
        ("bad_rows", ("load", "table", 15, 15), ("ids", [0, 1], 5, 2)),
        ("bad_row_in_an_op", ("load", "table", 15, 15), ("ids", [1], 5, 1)),
        ("bad_row_in_a_block", ("load", "table", 12, 6), ("ids", [2], 6, 1)),
        ("bad_one_of_two", ("atomic", "counts", 212, 9), ("rows", [2], 70, 1)),
        ("failed_assert", ("assert", None, None, None), ("ids", [1], 9, 1)),
        ("unclear_which_of_two", ("atomic", "counts", 11, 9), None),
        ("missing_mask", ("load", "table", 15, 15), None),
        ("short_output", ("store", "out", 3, 3), None),
        ("overstated_descriptor", ("load", "x", 12, 12), None),
        ("narrow_offsets", ("store", "out", -(2**31), 2**31 + 1), None),
    ],
)
def test_a_fault_names_its_access_and_only_a_guilty_integer(results, name, access, integer):
    found = results[name]["pinpoint"]
    assert tuple(found["kernel"][key] for key in ("access", "argument", "offset", "size")) == access
    named = tuple(found[key] for key in ("argument", "index", "value", "bad_count"))
    assert named == (integer or (None,) * 4)
    assert results[name]["family"] == ("other-assert" if "assert" in access else "illegal-access")


def test_a_fault_has_its_line_and_program_also_in_a_helper(results):
    for name, marker in (("bad_rows", "lookup"), ("short_output", "helper")):
        kernel = results[name]["pinpoint"]["kernel"]
        assert (kernel["name"], kernel["line"]) == ("lookup", line_of(marker))
        assert (kernel["program_id"], kernel["overflow_line"]) == ([1, 0, 0], None)


def test_an_overflow_is_placed_at_its_multiplication(results):
    assert results["narrow_offsets"]["pinpoint"]["kernel"]["overflow_line"] == line_of("overflow")


def test_what_the_interpreter_cannot_run_is_no_finding(results):
    assert "could not run with_assembly" in results["assembly"]


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, {"TRITON_INTERPRET": "1"}], ids=["plain", "by variable"])
def test_run_follows_the_integer_to_its_origin_and_sample(tmp_path, env):
    source = PRELUDE + IMPORT_KERNELS + SHIFTED_IDS
    done, report = run_script(tmp_path, source, "--device", "cpu", env=env, fresh=bool(env))
    found = report["pinpoint"]
    assert (found["variable"], found["value"], found["sample"]) == ("rows", -2, 21)
    assert found["site"]["code"].endswith("# site") and found["origin"]["code"].endswith("# origin")
    assert "no valid index into table" in report["events"][0]["causes"][0]["summary"]
    assert "reads table at offset -6" in report["verdict"] and "# lookup" in done.stderr


BAD_IDS = """
ids = torch.arange(80) % 5
ids[21], ids[62] = 9, 7
table, head = torch.rand(5, 3).cuda(), nn.Linear(3, 1).cuda()
optimizer = torch.optim.SGD(head.parameters(), 0.1)
for (batch,) in DataLoader(TensorDataset(ids), 4):
    head(kernels.look_up(batch.cuda(), table)).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", ["scan", "run --keep-going"])
def test_every_bad_sample_is_listed(tmp_path, command):
    write_script(tmp_path, PRELUDE + IMPORT_KERNELS + BAD_IDS)
    options = ("-o", "report.json", "--", "python", "train.py")
    done = cudatriage(*command.split(), *options, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": "-1"})
    assert done.returncode == 1, done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["audit"]["samples"] == [21, 62]


@pytest.mark.slow
def test_a_triton_that_fails_the_self_test_is_named_and_blames_nobody(tmp_path):
    loses_stores = """
        from triton.runtime.interpreter import InterpreterBuilder
        InterpreterBuilder.create_masked_store = lambda *args: None
    """
    source = PRELUDE + IMPORT_KERNELS + textwrap.dedent(loses_stores) + SHIFTED_IDS
    _, report = run_script(tmp_path, source, "--device", "cpu")
    assert report["pinpoint"] is None
    assert "failed the test of its interpreter (it got a healthy kernel wrong)" in json.dumps(
        report
    )
    assert "This version of Triton failed the probe's self-test" in report["verdict"]


# No GPU runs these. The stand-in for its launch does nothing, or fails as Triton's would.
ON_A_STAND_IN = f"""
import pathlib, triton
from cudatriage.probe.triton_kernels.launches import DeviceLaunches
dies, warnings = False, pathlib.Path(__file__).with_name("warnings.txt").open("w", buffering=1)
def launch(kernel, *args, **options):
    if dies:
        raise RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered")
    return "launched"
triton.JITFunction.run = launch
DeviceLaunches(lambda text: print(text, file=warnings)).install(triton)
{IMPORT_KERNELS}
ids, table = torch.arange(400) % 5, torch.rand(5, 3)
ids[301] = 500
"""


def test_a_launch_that_failed_is_explained_from_its_saved_integers(tmp_path):
    source = """
        for (batch,) in DataLoader(TensorDataset(ids), 4):
            dies = bool(batch.max() > 4)
            kernels.look_up(batch, table)
    """
    found = probe(tmp_path, ON_A_STAND_IN + textwrap.dedent(source)).pinpoint
    assert (found.index, found.value, found.sample) == ((1,), 500, 301)
    assert (found.kernel.line, found.kernel.offset) == (line_of("lookup"), 1500)


def test_a_launch_that_survived_is_only_warned_of_and_is_left_as_it_was(tmp_path):
    source = """
        load, out = triton.language.load, torch.zeros(4, 3)
        for (batch,) in DataLoader(TensorDataset(ids), 4):
            if batch.max() > 4:
                assert kernels.lookup[(4,)](batch, table, out, 3, 3) == "launched"
        assert triton.language.load is load and not out.any()
    """
    job = probe(tmp_path, ON_A_STAND_IN + textwrap.dedent(source))
    (warning,) = (tmp_path / "warnings.txt").read_text().splitlines()
    assert "where ids[1] is 500. The GPU did not stop it." in warning and not job.all("finding")


def test_an_address_made_from_unsaved_floats_is_not_blamed(tmp_path):
    source = """
        dies = True
        kernels.bin_values[(1,)](torch.full((4,), 4.0), torch.zeros(3, dtype=torch.int32))
    """
    job = probe(tmp_path, ON_A_STAND_IN + textwrap.dedent(source), raises=True)
    assert "interpreting it showed no fault" in (tmp_path / "warnings.txt").read_text()
    assert not job.all("finding")


@pytest.mark.slow
def test_run_explains_a_launch_that_fails_on_the_simulated_device(tmp_path):
    source = """
        import triton
        class DeadDriver:
            def get_current_device(self):
                raise RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered")
        triton.runtime.driver.set_active(DeadDriver())
        ids, table = torch.arange(40) % 5, torch.rand(5, 3).to("sim")
        ids[2] = 500
        for (batch,) in DataLoader(TensorDataset(ids), 4):
            kernels.lookup[(4,)](batch.to("sim"), table, torch.empty(4, 3).to("sim"), 3, 3)
    """
    source = PRELUDE + IMPORT_KERNELS + textwrap.dedent(source)
    done, report = run_script(tmp_path, source, env=SIMULATOR)
    found = report["pinpoint"]
    assert found and len(report["attempts"]) == 1, done.stderr
    assert (found["value"], found["sample"], found["kernel"]["argument"]) == (500, 2, "table")


LIGER = """
import liger_kernel.transformers.functional as liger
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
labels = torch.arange(24) % 10
labels[3] = -100
y = labels[:6].cuda()
def by_liger(x, w):
    yield liger.liger_cross_entropy(x @ w.T, y)
    yield LigerFusedLinearCrossEntropyLoss()(w, x, y)
    yield liger.liger_rms_norm(x, w[0], 1e-6)
    yield liger.liger_layer_norm(x, w[0], w[1], 1e-6)
    yield liger.liger_swiglu(x * 1, w[:6] * 1)
    yield liger.liger_geglu(x * 1, w[:6] * 1)
def by_torch(x, w):
    yield F.cross_entropy(x @ w.T, y)
    yield F.cross_entropy(x @ w.T, y)
    yield F.rms_norm(x, (16,), w[0], 1e-6)
    yield F.layer_norm(x, (16,), w[0], w[1], 1e-6)
    yield F.silu(x) * w[:6]
    yield F.gelu(x, approximate="tanh") * w[:6]
def with_gradients(out):
    return out.float().clone(), torch.autograd.grad(out, inputs, torch.full_like(out, 0.5))
for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 0.05)):
    inputs = [torch.randn(rows, 16).to("cuda", dtype).requires_grad_() for rows in (6, 10)]
    for pair in zip(by_liger(*inputs), by_torch(*inputs), strict=True):
        torch.testing.assert_close(*map(with_gradients, pair), rtol=tolerance, atol=tolerance)
print("as torch")
labels[13] = 10
weight = torch.randn(10, 16, device="cuda", requires_grad=True)
for x, y in DataLoader(TensorDataset(torch.randn(24, 16), labels), 6):
    LigerFusedLinearCrossEntropyLoss()(weight, x.cuda(), y.cuda())  # site
"""


@pytest.mark.slow
@needs("liger_kernel")
def test_liger_gives_what_torch_does_and_its_labels_are_checked(tmp_path):
    done, report = run_script(tmp_path, PRELUDE + LIGER, "--device", "cpu")
    assert "as torch" in done.stdout, done.stderr
    found = report["pinpoint"]
    assert (report["events"][0]["family"], found["limit"]) == ("class-target", 10)
    assert (found["index"], found["value"], found["sample"]) == ([1], 10, 13)
    assert found["site"]["code"].endswith("# site")
