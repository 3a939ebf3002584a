"""A healthy job stays as it is, and a report claims no more than is known."""

import bz2
import gzip
import shutil
import subprocess
import sys

import pytest

from cudatriage import triage
from tests.rerun.jobs import LOSS_ASSERT, saved_report
from tests.support import TOOL, cudatriage, environment, run_alone, run_script, write_script

CRASH = """
import torch
torch.nn.functional.cross_entropy(torch.zeros(2, 5).cuda(), torch.tensor([1, 0]).cuda() - 1)
"""
HANDLES_ERRORS = """
import random, torch

class Rows:
    def __getitem__(self, at):
        return torch.arange(3)[torch.tensor([at])]

torch.manual_seed(0), random.seed(0)
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True, device=DEVICE)], 0.1)
for step in range(6):
    try:
        torch.arange(3)[torch.tensor([5])]
    except IndexError:
        optimizer.step()
    assert len(list(Rows())) == 3
print(step, torch.rand(1).item(), random.random())
"""


@pytest.mark.parametrize("options", [(), ("--keep-going",)])
@pytest.mark.slow
def test_a_job_that_handles_its_index_errors_is_healthy(tmp_path, options):
    done, report = run_script(tmp_path, HANDLES_ERRORS.replace("DEVICE", "'cuda'"), *options)
    plain = run_alone(write_script(tmp_path, HANDLES_ERRORS.replace("DEVICE", "'cpu'")))
    assert (done.returncode, done.stdout) == (0, plain.stdout)
    assert (report["events"], report["pinpoint"], len(report["attempts"])) == ([], None, 1)


@pytest.mark.parametrize("handler", ["raise", "traceback.print_exc(); raise SystemExit(1)"])
@pytest.mark.slow
def test_a_host_error_that_ends_the_job_is_pinpointed(tmp_path, handler):
    source = f"""
        import torch, traceback
        try:
            torch.arange(3)[torch.tensor([0, 5])]
        except Exception:
            {handler}
    """
    found = run_script(tmp_path, source, "--trace", "never")[1]["pinpoint"]
    assert (found["index"], found["value"], found["limit"]) == ([1], 5, 3)


@pytest.mark.slow
def test_an_error_after_a_handled_one_is_not_blamed_on_it(tmp_path):
    source = HANDLES_ERRORS.replace("DEVICE", "'cpu'") + "{}['label']"
    report = run_script(tmp_path, source)[1]
    assert report["pinpoint"] is None and report["verdict"].endswith("KeyError: 'label'")


def test_under_guard_a_host_index_error_is_both_kinds():
    import torch

    from cudatriage import DeviceAssertError, guard

    with guard(), pytest.raises(IndexError) as caught:
        torch.arange(3)[torch.tensor([5])]
    assert isinstance(caught.value, DeviceAssertError) and caught.value.pinpoint["value"] == 5
    with guard(), pytest.raises(DeviceAssertError) as caught:
        torch.arange(3).gather(0, torch.tensor([5]))
    assert not isinstance(caught.value, IndexError)  # as torch's own is not


def test_scripts_in_a_row_draw_differently_and_alike_on_the_next_run(tmp_path):
    draw = "python -c 'import random; print(random.random())'"
    command = ("run", "--seed", "3", "--", "bash", "-c", f"{draw}; {draw}; {draw}")
    first, second = (cudatriage(*command, cwd=tmp_path).stdout.split() for _ in range(2))
    assert len(set(first)) == 3 and first == second


@pytest.mark.slow
def test_higher_order_ops_keep_their_gradients(tmp_path):
    source = """
        import torch
        from torch.nn.attention import flex_attention as flex
        x, scale = torch.ones(3, requires_grad=True), torch.tensor(2.0, requires_grad=True)
        torch.cond(x.sum() > 0, lambda x: x * scale, lambda x: x - scale, (x,)).sum().backward()
        flex._validate_device = lambda *tensors: None  # torch allows these gradients only on a GPU
        torch.manual_seed(0)
        q, bias = torch.randn(1, 1, 4, 16, requires_grad=True), torch.randn(4, requires_grad=True)
        flex.flex_attention(q, q, q, lambda s, b, h, i, j: s + bias[j]).square().sum().backward()
        print(x.grad.tolist(), scale.grad.item(), bias.grad.tolist())
    """
    done, _ = run_script(tmp_path, source, fresh=True)
    plain = run_alone(tmp_path / "train.py")
    assert done.stdout == plain.stdout and done.stdout.startswith("[2.0, 2.0, 2.0] 3.0 ["), (
        done.stderr
    )


def test_an_error_behind_the_made_up_gpu_says_so(tmp_path):
    source = """
        import os, torch
        print(os.environ["COMET_START_ONLINE"])
        if torch.cuda.is_available():
            os.stat("/missing/nvidia-smi")
    """
    done, report = run_script(tmp_path, source)
    assert done.stdout == "0\n" and "made-up GPU" in report["next_step"]["text"]


def test_no_second_attempt_follows_piped_input(tmp_path):
    write_script(tmp_path, "import torch\ninput()" + CRASH)
    cudatriage("run", "-o", "report.json", sys.executable, "train.py", cwd=tmp_path, stdin="go\n")
    report = saved_report(tmp_path)
    assert len(report["attempts"]) == 1 and "read piped input" in report["notes"][0]
    assert report["next_step"]["text"].startswith("Look for a `- 1`")


@pytest.mark.slow
def test_a_second_attempt_that_waits_for_ever_is_stopped(tmp_path):
    write_script(tmp_path, "import os, time\nos.system('mkdir .nv') and time.sleep(600)" + CRASH)
    hurried = "import cudatriage.runner.planning as p; p.MOST_SECONDS = 2"
    hurried += "; import cudatriage.__main__"
    command = [TOOL[0], "-c", hurried, "run", "-o", "report.json", sys.executable, "train.py"]
    subprocess.run(command, cwd=tmp_path, env=environment(), stdin=subprocess.DEVNULL, timeout=90)
    report = saved_report(tmp_path)
    assert [attempt["outcome"] for attempt in report["attempts"]] == ["pinpoint", "timeout"]
    assert "stopped at its time limit" in report["notes"][0]


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashed")
    (folder / "masks.log").write_text(
        LOSS_ASSERT.replace("Loss.cu:250: nll_loss_", "NLLLoss2d.cu:9: ")
    )
    done, report = run_script(folder, CRASH, "--log", "masks.log", "-o", "a.txt", "-o", "a.md")
    return folder, done, report


def test_the_traceback_is_shown_once_and_without_the_probe(crashed):
    _, done, report = crashed
    assert len(report["attempts"]) == 2 and done.stderr.count("Traceback") == 1
    assert "_cudatriage_probe/" not in done.stderr


def test_a_proved_cause_stands_alone(crashed):
    assert [cause["id"] for cause in crashed[2]["events"][0]["causes"]] == ["label-range"]


def test_another_kernel_is_not_the_same_failure(crashed):
    report = crashed[2]
    assert "runs another kernel" in report["warnings"][0] and "same failure" not in str(
        report["notes"]
    )


@pytest.mark.parametrize(
    "name", [".cudatriage", "a.txt", "a.md", ".cudatriage/*/job-output/*-1.log"]
)
def test_our_own_output_reads_as_its_crash(crashed, name):
    assert triage(next(crashed[0].glob(name))).events[0].family == "class-target"


def test_so_does_a_copy_of_the_folder_of_runs_under_another_name(crashed, tmp_path):
    assert (
        triage(shutil.copytree(crashed[0] / ".cudatriage", tmp_path / "saved")).pinpoint.value == -1
    )


def test_our_text_report_of_a_log_reads_as_its_crash():
    event = triage(cudatriage(stdin=LOSS_ASSERT * 1200).stdout).events[0]
    assert (event.family, event.file, event.count) == ("class-target", "Loss.cu", 1200)


def test_a_cut_report_is_rebuilt_from_the_records(crashed, tmp_path):
    folder = shutil.copytree(crashed[2]["run_dir"], tmp_path / "copy")
    (folder / "report.json").write_text('{"schema_version": 1, "verd')
    report = triage(folder)
    assert (report.pinpoint.value, report.pinpoint.origin.op) == (-1, "sub")
    assert any("rebuilt from the records" in note for note in report.notes)
    for records in folder.glob("records/*/*.jsonl"):
        records.write_bytes(records.read_bytes()[:900])
    assert triage(folder).events[0].family == "class-target"


def test_an_archive_with_nothing_readable_is_an_error(tmp_path):
    (tmp_path / "crash.log.bz2").write_bytes(bz2.compress(LOSS_ASSERT.encode() * 99)[:80])
    done = cudatriage("crash.log.bz2", cwd=tmp_path)
    assert done.returncode == 2 and "cut off or damaged" in done.stderr


CAUGHT = """
import threading, torch
table, ids = torch.zeros(4).cuda() + 1, torch.tensor([0, 4]).cuda() + 0
def evaluate():
    try:
        with torch.no_grad():
            {call}
    except Exception as error:
        print("caught")
{start}
"""


@pytest.mark.parametrize(
    "start", ["evaluate()", "thread = threading.Thread(target=evaluate); thread.start()"]
)
def test_a_fault_that_the_job_catches_is_a_finding_with_its_doubt(tmp_path, start):
    done, report = run_script(tmp_path, CAUGHT.format(call="table[ids]", start=start))
    assert (done.returncode, report["pinpoint"]["value"]) == (1, 4)
    assert any("could not tell whether those tensors" in text for text in report["warnings"])


def test_one_on_tensors_that_were_brought_to_the_host_is_none(tmp_path):
    source = CAUGHT.format(call="table.cpu()[ids.cpu()]", start="evaluate()")
    done, report = run_script(tmp_path, source)
    assert (done.returncode, done.stdout, report["events"]) == (0, "caught\n", [])


def test_a_cut_archive_gives_the_crash_that_it_holds(tmp_path):
    packed = gzip.compress(("step 1 loss=0.5\n" * 5000 + LOSS_ASSERT * 3).encode())
    (tmp_path / "job.log.gz").write_bytes(packed[:-8])
    report = triage(tmp_path / "job.log.gz")
    assert (report.events[0].family, report.events[0].count) == ("class-target", 3)
