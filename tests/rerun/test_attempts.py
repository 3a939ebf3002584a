"""Real torch jobs under `run`: which attempts are made, and how each ends."""

import textwrap

import pytest

from tests.rerun.jobs import LOSS_ASSERT, SHIFTED_LABEL, is_gone, saved_report
from tests.support import cudatriage, run_alone, run_script, write_script

ENDLESS = """
import os, torch
weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
while True:
    print("step", os.getpid())
    optimizer.step()
"""
# The shift is wrong only in step 9, whose batch looks like the others, so that is not traced.
LATE_SHIFT = (
    SHIFTED_LABEL.replace("32", "64")
    .replace("labels[13] = 0", "shifts = iter([1] * 9 + [2] + [1] * 6)")
    .replace("randn", "ones")
    .replace("targets - 1", "targets - next(shifts)")
)


def outcomes(report):
    return [(attempt["kind"], attempt["outcome"]) for attempt in report["attempts"]]


def test_a_trace_attempt_follows_and_adds_the_origin(tmp_path):
    (tmp_path / "crash.log").write_text(LOSS_ASSERT)
    done, report = run_script(tmp_path, LATE_SHIFT, "--log", "crash.log", "--run-dir", "out")
    found = report["pinpoint"]
    assert (done.returncode, done.stdout) == (1, "")
    assert outcomes(report) == [("cpu", "pinpoint"), ("trace", "pinpoint")]
    assert "Starting a trace attempt" in done.stderr
    assert (found["index"], found["value"], found["step"], found["sample"]) == ([0], -1, 9, 36)
    assert found["origin"]["line"] == 12
    assert "The same failure as in the log came back (class-target)." in report["notes"]
    assert cudatriage("out", "-o", "again.json", cwd=tmp_path).returncode == 1
    assert (tmp_path / "again.json").read_text() == (tmp_path / "report.json").read_text()


@pytest.mark.slow
def test_a_trace_that_does_not_fail_alike_adds_nothing_and_stops_soon(tmp_path):
    once = "[2 - os.path.exists('.nv')] + [1] * 6); os.makedirs('.nv', exist_ok=True)"
    _, report = run_script(tmp_path, "import os" + LATE_SHIFT.replace("[2] + [1] * 6)", once))
    assert outcomes(report) == [("cpu", "pinpoint"), ("trace", "max-steps")]
    assert report["attempts"][1]["steps"] == 11
    assert (report["pinpoint"]["value"], report["pinpoint"]["origin"]) == (-1, None)


@pytest.mark.slow
def test_a_segfault_is_traced_to_the_non_finite_value(tmp_path):
    done, report = run_script(
        tmp_path,
        """
        import ctypes, torch
        weight = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for step in range(5):
            boxes = torch.sqrt(weight.detach() * (2 - step))
            if boxes.isnan().any():
                ctypes.string_at(0)
            optimizer.step()
        """,
    )
    found = report["pinpoint"]
    assert (done.returncode, report["events"][0]["family"]) == (139, "segfault")
    assert outcomes(report) == [("cpu", "crash"), ("trace", "crash")]
    assert (found["inferred"], found["value"], found["step"]) == (True, "nan", 3)
    assert (found["site"]["line"], found["origin"]["line"]) == (7, 5)
    assert found["site"]["code"] == "ctypes.string_at(0)"
    assert "_keep_watch" not in "".join(report["excerpt"])


@pytest.mark.parametrize(
    "mistake",
    [
        "print('RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB')\n{}['key']",
        "next(iter(torch.utils.data.DataLoader(torch.utils.data.Subset(torch.ones(2), [5]))))",
    ],
)
@pytest.mark.slow
def test_an_ordinary_failure_runs_once_and_is_no_finding(tmp_path, mistake):
    done, report = run_script(tmp_path, f"import torch\n{mistake}")
    assert (done.returncode, report["events"], report["pinpoint"]) == (1, [], None)
    assert outcomes(report) == [("cpu", "error")]
    assert "no device assert" in report["verdict"]


@pytest.mark.slow
def test_a_failure_of_the_fallback_is_not_blamed_on_the_job(tmp_path):
    _, report = run_script(
        tmp_path, "import torch\nraise RuntimeError('Not compiled with GPU support')"
    )
    assert (outcomes(report), report["events"]) == ([("cpu", "fallback-limit")], [])


@pytest.mark.slow
def test_a_healthy_job_is_unchanged_and_a_printed_error_is_no_finding(tmp_path):
    (tmp_path / "crash.log").write_text(LOSS_ASSERT)
    source = """
        import random
        random.seed(1)
        import numpy, torch
        numpy.random.seed(2)
        torch.manual_seed(3)
        net = torch.compile(torch.nn.Linear(2, 2), backend="eager", fullgraph=True)
        print(random.random(), numpy.random.rand(), net(torch.rand(2)), list(net.state_dict()))
        print(open("crash.log").read())
        """
    done, report = run_script(tmp_path, source, "--log", "crash.log", fresh=True)
    plain = run_alone(write_script(tmp_path, f"import torch{textwrap.dedent(source)}"))
    assert (done.returncode, done.stdout, report["events"]) == (0, plain.stdout, [])
    assert outcomes(report) == [("cpu", "finished")]
    assert "torch.compile ran eagerly." in report["attempts"][0]["changes"]
    assert report["verdict"].startswith("The failure in the log (class-target) did not come back.")
    assert "It ran on the CPU" in report["notes"][0]


@pytest.mark.slow
def test_open_randomness_is_pinned_and_differs_between_children(tmp_path, fresh_processes):
    source = """
        import multiprocessing, random, numpy

        def draw():
            print(random.random(), numpy.random.rand(), numpy.random.default_rng().random())

        if __name__ == "__main__":
            draw()
            for _ in range(2):
                child = multiprocessing.get_context("spawn").Process(target=draw)
                child.start()
                child.join()
            print(hash("text"))
        """
    first, report = run_script(tmp_path, source)
    seed = report["attempts"][0]["seed"]
    assert run_script(tmp_path, source, "--seed", seed)[0].stdout == first.stdout
    other = run_script(tmp_path, source, "--seed", seed + 1)[0].stdout
    assert len(set((first.stdout + other).split())) == 20


@pytest.mark.slow
def test_a_swallowed_error_is_found_and_the_job_and_its_wrapper_stopped(tmp_path):
    swallowing = """\
    try:
        torch.zeros(3).cuda().gather(0, torch.tensor([3]).cuda())
    except RuntimeError:
        pass
"""
    write_script(tmp_path, ENDLESS + swallowing)
    wrapper = ["bash", "-c", "python train.py; echo published"]
    done = cudatriage("run", "-o", "report.json", "--trace", "never", *wrapper, cwd=tmp_path)
    assert (done.returncode, saved_report(tmp_path)["pinpoint"]["value"]) == (1, 3)
    assert done.stdout.split()[::2] == ["step", "step"]
    assert is_gone(done.stdout.split()[1])


@pytest.mark.slow
def test_a_wrapper_that_exits_0_still_yields_the_finding(tmp_path):
    write_script(tmp_path, "import torch\ntorch.zeros(3).gather(0, torch.tensor([3]))")
    wrapper = ["sh", "-c", "python train.py 2>/dev/null; true"]
    done = cudatriage("run", "-o", "report.json", "--trace", "never", *wrapper, cwd=tmp_path)
    assert (done.returncode, saved_report(tmp_path)["pinpoint"]["limit"]) == (1, 3)


def test_max_steps(tmp_path):
    done, report = run_script(tmp_path, ENDLESS, "--max-steps", "4")
    assert (done.returncode, done.stdout.count("step")) == (0, 4)
    assert (outcomes(report), report["attempts"][0]["steps"]) == ([("cpu", "max-steps")], 4)


@pytest.mark.slow
def test_max_memory(tmp_path, fresh_processes):
    source = """
        import time, torch
        hoard = []
        for _ in range(60):
            hoard.append(torch.ones(2**23))
            time.sleep(0.1)
        time.sleep(60)
        """
    done, report = run_script(tmp_path, source, "--max-memory", "0.6")
    assert (done.returncode, outcomes(report), report["events"]) == (125, [("cpu", "memory")], [])


def test_device_cuda_with_no_gpu_is_refused(tmp_path):
    done, report = run_script(
        tmp_path, "import torch\nprint('ran')", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert (done.returncode, done.stdout) == (125, "")
    assert "sees no GPU" in report["verdict"]


def test_the_finding_survives_a_run_folder_that_takes_no_more(tmp_path):
    source = """
        import glob, os, torch
        (records,) = glob.glob("out/records/*/*.jsonl")
        os.remove(records)
        os.symlink("/dev/full", records)
        try:
            torch.zeros(3).gather(0, torch.tensor([3]))
        finally:
            os.remove(records)
        """
    _, report = run_script(tmp_path, source, "--run-dir", "out", "--trace", "never")
    assert (report["pinpoint"]["value"], report["attempts"][0]["processes_probed"]) == (3, 1)
    assert report["files"] == []  # the spare records are ours, not the job's


@pytest.mark.slow
def test_an_audit_that_is_cut_short_says_so(tmp_path):
    done, report = run_script(tmp_path, SHIFTED_LABEL, "--keep-going", "--max-steps", "6")
    assert (done.returncode, report["attempts"][0]["steps"]) == (1, 6)
    assert (report["audit"]["samples"], report["audit"]["complete"]) == ([13], False)
    assert report["warnings"][-1].endswith("stopped at its limit of 6 steps.")


@pytest.mark.slow
def test_one_report_has_one_rank(tmp_path):
    source = "import torch\ntorch.zeros(3).cuda()[torch.tensor([5]).cuda()]"
    launchers = {"SLURM_PROCID": "0", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}
    _, report = run_script(tmp_path, source, "--trace", "never", env=launchers)
    assert (report["pinpoint"]["rank"], report["ranks"][0]["rank"]) == (3, 3)
