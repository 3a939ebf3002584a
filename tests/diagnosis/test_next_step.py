"""The next step fits the kind of job."""

import pytest

from cudatriage import triage
from tests.logs.crashes import ASSERT_ERROR, assertion

PACKAGES = "/opt/venv/lib/python3.11/site-packages"
RUN = "cudatriage run -- "


def command_after(*frames):
    listed = "".join(
        f'  File "{file}", line 7, in {function}\n    step()\n' for file, function in frames
    )
    log = f"{assertion()}Traceback (most recent call last):\n{listed}{ASSERT_ERROR}"
    return triage(log).next_step.command.removeprefix(RUN)


@pytest.mark.parametrize("file", ["flask/app.py", "gradio/queueing.py", "starlette/routing.py"])
def test_a_web_framework_is_a_server(file):
    frames = (f"{PACKAGES}/{file}", "dispatch"), ("/srv/app/api.py", "predict")
    assert command_after(*frames) == "YOUR_SERVER_COMMAND"


def test_a_test_is_run_by_itself():
    frames = (f"{PACKAGES}/_pytest/python.py", "call"), ("tests/test_net.py", "test_loss")
    assert command_after(*frames) == "python -m pytest tests/test_net.py -k test_loss"


def test_a_script_that_evaluates_is_no_test():
    assert command_after(("test.py", "<module>"), ("test.py", "test_epoch")) == "python test.py"


@pytest.mark.parametrize(
    "frames",
    [
        [],
        [("/opt/venv/bin/yolo", "<module>"), (f"{PACKAGES}/ultralytics/cfg.py", "entrypoint")],
        [("<frozen runpy>", "_run_module_as_main"), ("/srv/job/kit/fit.py", "<module>")],
    ],
    ids=["no-frames", "console-script", "module"],
)
def test_no_script_is_made_up(frames):
    assert command_after(*frames) == "YOUR_COMMAND"


def test_the_drivers_note_of_a_stopped_job_points_to_that_jobs_output():
    step = triage("NVRM: Xid (PCI:0000:17:00): 43, pid=9, name=python\n").next_step
    assert step.command.startswith("cudatriage JOB.log")


@pytest.mark.parametrize(
    ("cut", "first"), [("CUDA error: d", "x"), ("CUDA er", "x"), ("CUDA error: out of", "y")]
)
def test_the_first_dead_test_is_named_where_the_summary_cuts_its_error(cut, first):
    log = (
        f"FAILED test_a.py::test_x - RuntimeError: {cut}...\n"
        f"FAILED test_a.py::test_y - {ASSERT_ERROR}"
    )
    assert triage(log).next_step.command.endswith(f"pytest test_a.py::test_{first}")


def test_a_torch_of_unknown_age_is_not_said_to_be_out_of_reach():
    text = triage(f"THCudaCheck FAIL file=THCGeneral.cpp\n{assertion()}").next_step.text
    assert "needs 1.7 or later" in text and "cannot" not in text
