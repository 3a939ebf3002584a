"""Causes each family of failure for real, then checks the log reader and the pinpoint on it.

`make test-gpu` keeps the logs in its archive. A few families also run on the
simulated accelerator, so that this harness is itself tested where there is no GPU.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.devices import evidence_folder, gpu_count, on_cuda, variables
from tests.support import cudatriage, environment, run_alone

TRIGGER = Path(__file__).with_name("trigger.py")
# What trigger.py passes to each op: the first bad element's index and value, and the limit.
PINPOINTS = {
    "class-target": ([1], 4, 4),
    "bce-input": ([2], 1.5, None),
    "bce-target": ([0], 2.0, None),
    "index-select": ([1, 0], 7, 6),
    "gather-scatter": ([1, 0], -1, 3),
    "tensor-index": ([2], 9, 5),
    "probability": ([1], "nan", None),
    "compiled-index": ([1], 8, 5),
}
ASSERTS = [*PINPOINTS, "size-mismatch", "other-assert"]
LATE = [*ASSERTS, "assert-unknown", "illegal-access"]
OTHERS = ["segfault", "out-of-memory", "other-cuda-error", "collective-timeout"]


def cases(on_gpu, simulated):
    return [on_cuda(family) for family in on_gpu] + [(family, "sim") for family in simulated]


def command(family, device):
    if family != "collective-timeout":
        return [sys.executable, TRIGGER, family, device]
    if gpu_count() < 2:
        pytest.skip("needs two GPUs")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return [sys.executable, *torchrun, "--nproc-per-node", "2", TRIGGER, family, device]


def read_crash(family, device, blocking, scratch):
    """Trigger the failure, save its log, and give the report on that log."""
    log = evidence_folder(scratch, "logs") / f"{family}{'-blocking' * blocking}.log"
    env = {**variables(device), "CUDA_LAUNCH_BLOCKING": str(int(blocking))}
    if device == "sim":
        # A segfault's dump would show the frames beneath a forked script.
        crash = run_alone(TRIGGER, family, device, env=env, fresh=family == "segfault")
        printed = (crash.stdout + crash.stderr).encode()
    else:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        line = command(family, device)
        crash = subprocess.run(line, env=environment(**env), timeout=600, **streams)
        printed = crash.stdout
    log.write_bytes(printed)
    assert crash.returncode != 0, "the trigger did not fail"
    report = json.loads(cudatriage("read", "--format", "json", log).stdout)
    assert [event["family"] for event in report["events"][:1]] == [family], printed.decode()
    return report


def guilty_function(family):
    return "class_target" if family == "assert-unknown" else family.replace("-", "_")


@pytest.mark.parametrize(
    ("family", "device"), cases(LATE, ["class-target", "size-mismatch", "assert-unknown"])
)
def test_a_late_error_is_not_blamed_on_a_bystander(family, device, tmp_path):
    traceback = read_crash(family, device, False, tmp_path)["traceback"]
    # On a GPU it is a race whether the error surfaces in the guilty call or after it.
    if traceback["user_frame"]["function"] != guilty_function(family):
        assert traceback["misleading"] is True


@pytest.mark.parametrize(("family", "device"), cases(LATE, ["index-select", "probability"]))
def test_with_blocking_launches_the_traceback_is_right(family, device, tmp_path):
    traceback = read_crash(family, device, True, tmp_path)["traceback"]
    assert traceback["misleading"] is not True
    if family != "compiled-index":  # which ends in generated code
        assert traceback["user_frame"]["function"] == guilty_function(family)


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(("family", "device"), cases(OTHERS, ["segfault"]))
def test_a_failure_that_is_no_assert(family, device, blocking, tmp_path):
    assert read_crash(family, device, blocking, tmp_path)["events"][0]["condition"] is None


@pytest.mark.parametrize(("family", "device"), cases(ASSERTS, ["bce-target", "gather-scatter"]))
def test_a_rerun_pinpoints_the_element_on_the_device(family, device, tmp_path):
    options = ("--device", "cuda", "--trace", "never", "-o", "report.json")
    done = cudatriage(
        "run", *options, "--", *command(family, device), cwd=tmp_path, env=variables(device)
    )
    report = json.loads((tmp_path / "report.json").read_text())
    pinpoint = report["pinpoint"]
    assert [attempt["kind"] for attempt in report["attempts"]] == ["device"], done.stderr
    # A rerun is eager, so the compiled lookup fails as plain indexing.
    assert report["events"][0]["family"] == family.replace("compiled", "tensor")
    assert pinpoint["site"]["file"] == str(TRIGGER)
    if family in PINPOINTS:
        assert (pinpoint["index"], pinpoint["value"], pinpoint["limit"]) == PINPOINTS[family]
