"""`cudatriage run` on a job whose device reports errors late and then stays dead."""

import pytest

from tests.simulator import SIMULATOR
from tests.support import run_alone, run_script, write_script

pytestmark = pytest.mark.slow

JOB = """
    import torch
    import torch.nn.functional as F

    device = "sim" if hasattr(torch, "sim") else "cuda"
    library = torch.library.Library("extension", "DEF")
    library.define("look_up(Tensor table, Tensor slots) -> Tensor")
    library.impl("look_up", lambda table, slots: table.new_empty(len(slots), 3), "Meta")
    if {has_cpu_kernel} or device == "sim":
        library.impl("look_up", lambda table, slots: table[slots], "CPU")

    model = torch.nn.Linear(3, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        slots = torch.tensor([0, {slot}]).to(device)
        labels = torch.tensor([1, {label}]).to(device)
        labels = labels - 1
        rows = torch.ops.extension.look_up(torch.ones(5, 3, device=device), slots)
        loss = F.cross_entropy(model(rows), labels)
        loss.backward()
        optimizer.step()
        print(loss.item())
"""
SUBTRACTION, CUSTOM_OP, LOSS, PRINT = 16, 17, 18, 21


def job(label="1", slot="1", has_cpu_kernel=True):
    return JOB.format(label=label, slot=slot, has_cpu_kernel=has_cpu_kernel)


def kinds(report):
    return [attempt["kind"] for attempt in report["attempts"]]


def test_a_healthy_job_runs_once(tmp_path):
    done, report = run_script(tmp_path, job(), env=SIMULATOR)
    assert (done.returncode, kinds(report), report["events"]) == (0, ["device"], [])
    assert len(done.stdout.split()) == 4


def test_a_late_error_is_pinpointed_and_traced_on_the_device(tmp_path):
    source = job(label="2 - step")
    crash = run_alone(write_script(tmp_path, source), env=SIMULATOR)
    (tmp_path / "crash.log").write_text(crash.stderr)
    assert f'train.py", line {PRINT}' in crash.stderr

    done, report = run_script(tmp_path, source, "--log", "crash.log", env=SIMULATOR)
    pinpoint = report["pinpoint"]
    assert kinds(report) == ["device", "trace"]  # with no loader, nothing marks the step
    assert (pinpoint["index"], pinpoint["value"], pinpoint["limit"]) == ([1], -1, 4)
    assert (pinpoint["step"], pinpoint["site"]["line"]) == (2, LOSS)
    assert pinpoint["origin"]["line"] == SUBTRACTION
    assert "Assertion `" not in done.stderr  # no kernel was allowed to fail


def test_a_kernel_with_no_check_is_pinpointed_on_the_cpu(tmp_path):
    _, report = run_script(tmp_path, job(slot="3 + step"), "--trace", "never", env=SIMULATOR)
    pinpoint = report["pinpoint"]
    assert kinds(report) == ["device", "cpu"]
    assert (pinpoint["value"], pinpoint["limit"], pinpoint["step"]) == (5, 5, 2)


def test_a_gpu_only_kernel_keeps_its_line_from_the_blocking_run(tmp_path):
    _, report = run_script(tmp_path, job(slot="5", has_cpu_kernel=False), env=SIMULATOR)
    assert kinds(report) == ["device", "cpu"]
    assert report["pinpoint"] is None
    assert report["events"][0]["condition"] == "slot < table_rows"
    assert report["traceback"]["user_frame"]["line"] == CUSTOM_OP
    assert report["traceback"]["misleading"] is False
    assert "only on a GPU" in report["attempts"][1]["detail"]


def test_without_blocking_the_line_is_marked_as_misleading(tmp_path):
    options = ("--no-blocking", "--device", "cuda")
    _, report = run_script(tmp_path, job(slot="5"), *options, env=SIMULATOR)
    assert kinds(report) == ["device"]
    assert report["events"][0]["condition"] == "slot < table_rows"
    assert report["traceback"]["user_frame"]["line"] > CUSTOM_OP
    assert report["traceback"]["misleading"] is True


def test_a_swallowed_error_is_still_the_root_of_the_ones_that_follow(tmp_path):
    source = job(slot="5").replace(
        "rows = torch.ops.extension.look_up(torch.ones(5, 3, device=device), slots)",
        "try: rows = torch.ops.extension.look_up(torch.ones(5, 3, device=device), slots)\n"
        "        except RuntimeError: continue",
    )
    _, report = run_script(tmp_path, source, "--trace", "never", env=SIMULATOR)
    assert kinds(report) == ["device", "cpu"]
    assert (report["pinpoint"]["value"], report["pinpoint"]["step"]) == (5, 0)
