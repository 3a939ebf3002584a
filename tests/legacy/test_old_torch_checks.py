"""The old-torch checks, on real old versions of Python and torch."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fallback.test_cases import assert_passed, outcomes
from tests.rerun.jobs import BAD_RANK, LOOPBACK, SHIFTED_LABEL, saved_report
from tests.support import ROOT, cudatriage, environment, run_script, write_script

pytestmark = pytest.mark.slow
PROGRAMS = Path(__file__).parent / "programs"

# The op, and the index, value and limit of the first bad element.
BAD_CALLS = {
    "cross_entropy": ["cross_entropy", [1], 9, 5],
    "ignored": ["cross_entropy", [2], -1, 5],
    "sequence": ["nll_loss", [1, 1], 9, 5],
    "image": ["cross_entropy", [0, 1, 1], 9, 5],
    "margin": ["multi_margin_loss", [1], 9, 5],
    "bce": ["binary_cross_entropy", [1], "nan", None],
    "embedding": ["embedding", [1, 1], 9, 5],
    "renormed": ["embedding", [1, 1], 9, 5],
    "bag": ["embedding_bag", [1], 9, 5],
    "bag_offsets": ["embedding_bag", [2], 1, None],
    "unsized_one_hot": ["one_hot", [2], -1, None],
    "one_hot": ["one_hot", [1, 1], 9, 5],
    "gather": ["gather", [1, 1], 9, 5],
    "gather_method": ["gather", [1, 1], 9, 5],
    "scatter_": ["scatter", [1, 1], 9, 5],
    "scatter_add": ["scatter_add", [1, 1], 9, 5],
    "index_select": ["index_select", [1], 9, 5],
    "on_the_host": ["index_select", [1], 9, 5],
}
# The batch, the sample, and whether the loader delivered the bad value.
BAD_LOOPS = {
    "shuffled_with_workers": [[15, 14, 13, 12], 13, True],
    "prefetched": [[12, 13, 14, 15], None, None],
    "changed_in_place": [[0, 1, 2, 3], None, None],
    "reordered_by_collate": [[12, 13, 14, 15], None, True],
    "after_the_loop": [None, None, None],
}
# The cases of tests/fallback/programs/idioms.py that need nothing newer than torch 1.7.
OLD_IDIOMS = """
    what_is_on_the_device_is_not_copied_again a_snapshot_on_the_host_keeps_its_values
    modules_keep_their_parameters_and_ties gradients_cross_a_move streams_and_events
    random_numbers_come_from_the_host_stream a_pinning_loader_with_workers checkpoints
    data_parallel other_threads
""".split()
CHANGES_FILES = """
import os, pathlib, shutil, tempfile
torch.save({}, "model.pt")
torch.save({}, "new.tmp")
os.replace("new.tmp", "best.pt")
pathlib.Path("notes.txt").write_text("new")
pathlib.Path("stale.pt").unlink()
shutil.rmtree("logs")
os.makedirs("logs/new")
with open("history.csv", "a") as history, tempfile.NamedTemporaryFile() as scratch:
    history.write("more")
"""
FILES = ("model.pt", "best.pt", "notes.txt", "stale.pt", "logs/old/events", "history.csv")
# No GPU is at hand, so in the first attempt the job claims one, and dies as it would there.
DIES_OF_A_SUBSCRIPT = """
    import json, os
    is_first = "attempt" not in json.loads(os.environ["CUDATRIAGE_PROBE"])
    if is_first:
        os.environ["CUDATRIAGE_GPU"] = "cuda"
    import torch
    torch.cuda.is_initialized = lambda: is_first

    dies = "def kernel(): raise RuntimeError('CUDA error: device-side assert triggered')"
    exec(compile(dies, "site-packages/torch/kernel.py", "exec"))
    torch.save({"is_first": is_first}, "model.pt")
    if is_first:
        print("IndexKernel.cu:91: operator(): block: [0,0,0], thread: [1,0,0] Assertion "
              '`index >= -sizes[i] && index < sizes[i] && "index out of bounds"` failed.')
    kernel() if is_first else torch.zeros(5).cuda()[torch.tensor([1, 7])]
"""


def under_env(folder, command, *options):
    printed = cudatriage("env", "--run-dir", folder / "triage", "--format", "json", *options)
    variables = environment(**json.loads(printed.stdout))
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def with_files(folder):
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return "import torch\n" + CHANGES_FILES


def are_intact(folder):
    return [(folder / name).read_bytes() for name in FILES] == [name.encode() for name in FILES]


def test_each_op_and_each_way_to_a_batch(tmp_path, each_python):
    assert_bad_calls_are_found(tmp_path, [each_python])


def test_the_same_on_the_newer_torch_that_an_old_python_may_have(tmp_path):
    as_if_old = (
        "import runpy, sys\n"
        "sys.modules['_cudatriage_probe.startup.bootstrap'].WHOLE_PROBE_PYTHON = (4, 0)\n"
        "runpy.run_path(sys.argv[1])"
    )
    assert_bad_calls_are_found(tmp_path, [sys.executable, "-c", as_if_old])


def assert_bad_calls_are_found(tmp_path, command):
    done = under_env(tmp_path, [*command, PROGRAMS / "bad_calls.py"])
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)

    def fields(cases, *names):
        return {case: [found[case][name] for name in names] for case in cases}

    assert fields(BAD_CALLS, "op", "index", "value", "limit") == BAD_CALLS
    assert fields(BAD_LOOPS, "batch", "sample", "arrived_bad") == BAD_LOOPS
    assert (found["sequence"]["variable"], found["in_a_model"]["module"]) == ("ids", "1.0")
    assert found["after_two_steps_of_a_gan"]["step"] == 2
    report = json.loads(cudatriage("--format", "json", tmp_path / "triage").stdout)
    assert (report["pinpoint"]["value"], report["notes"]) == (9, [])
    assert ["basic checks" in warning for warning in report["warnings"]] == [True]


def test_a_run_pinpoints_once_and_costs_no_file(tmp_path, each_python):
    source = with_files(tmp_path) + SHIFTED_LABEL
    done, report = run_script(tmp_path, source, python=each_python)
    found = report["pinpoint"]
    assert (done.returncode, len(report["attempts"])) == (1, 1)
    assert (found["variable"], found["index"], found["value"]) == ("targets", [1], -1)
    assert "cross_entropy" in source.splitlines()[found["site"]["line"] - 1]
    assert (found["step"], found["batch"]) == (3, [12, 13, 14, 15])
    assert (found["sample"], found["origin"], found["capsule"]) == (None, None, None)
    (warning,) = report["warnings"]
    assert "basic checks" in warning and "no origin" in warning
    assert "--trace" not in done.stderr and "cudatriage scan" not in done.stderr
    assert are_intact(tmp_path) and not (tmp_path / "logs/new").exists()
    assert all(change["path"].startswith(str(tmp_path)) for change in report["files"])


def test_a_healthy_job_computes_the_same(tmp_path, each_python):
    command = [each_python, "-B", PROGRAMS / "healthy.py"]
    plain = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert plain.returncode == 0, plain.stderr
    done = cudatriage("run", "-o", "report.json", "--", *command, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, plain.stdout), done.stderr
    report = saved_report(tmp_path)
    assert report["verdict"] == "The job finished after 4 steps, and no check failed."
    assert len(report["warnings"]) == 2  # the basic checks, and the model that was overwritten
    assert not [note for note in report["notes"] if "unchecked" in note]


def test_the_cpu_fallback_maps_what_an_old_torch_has(each_python):
    processes = outcomes(each_python, "idioms.py")
    for case in OLD_IDIOMS:
        assert_passed(f"case_{case}", processes)
    assert any("GradScaler were off" in change for change in processes[0]["changes"])


def test_a_bad_rank_is_named_and_its_launcher_is_no_worker(tmp_path, each_python):
    write_script(tmp_path, BAD_RANK)
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        options = ["--nproc_per_node=2", f"--master_port={spare.getsockname()[1]}"]
    command = [each_python, "-m", "torch.distributed.launch", *options, "train.py"]
    cudatriage("run", "-o", "report.json", "--", *command, cwd=tmp_path, env=LOOPBACK)
    report = saved_report(tmp_path)
    found = report["pinpoint"]
    assert report["attempts"][0]["processes_probed"] == 2
    assert (found["rank"], found["step"], found["index"], found["value"]) == (1, 2, [2], 7)


@pytest.mark.parametrize(
    ("line", "outcome", "value"),
    [
        ("{}['key']", "error", None),
        ("torch.cuda.ByteStorage(1)", "fallback-limit", None),
        ("torch.nn.Embedding(3, 2)(torch.tensor([3]))", "pinpoint", 3),
    ],
)
def test_an_uncaught_error_is_seen_past_the_jobs_own_hook(tmp_path, python, line, outcome, value):
    source = f"import sys, torch\nsys.excepthook = lambda *error: None\n{line}"
    done, report = run_script(tmp_path, source, python=python)
    assert (done.returncode, [each["outcome"] for each in report["attempts"]]) == (1, [outcome])
    assert (report["pinpoint"] or {}).get("value") == value


def test_a_second_attempt_explains_a_subscript_and_is_undone(tmp_path, python):
    _, report = run_script(tmp_path, DIES_OF_A_SUBSCRIPT, python=python)
    found = report["pinpoint"]
    assert [attempt["kind"] for attempt in report["attempts"]] == ["device", "cpu"]
    assert (found["op"], found["value"], found["limit"]) == ("__getitem__", 7, 5)
    assert (found["site"]["line"], found["index"]) == (14, None)
    assert [(each["attempt"], each["outcome"]) for each in report["files"]] == [
        (1, "kept"),
        (2, "undone"),
    ]


def test_a_segfault_starts_no_trace(tmp_path, python):
    _, report = run_script(tmp_path, "import ctypes, torch\nctypes.string_at(0)", python=python)
    assert (report["events"][0]["family"], len(report["attempts"])) == ("segfault", 1)
    assert "--trace" not in json.dumps(report)


def test_keep_going_stops_at_the_first_bad_value(tmp_path, python):
    source = with_files(tmp_path) + SHIFTED_LABEL
    done, report = run_script(tmp_path, source, "--keep-going", python=python)
    assert (done.returncode, report["pinpoint"]["step"], report["audit"]) == (1, 3, None)
    assert any("No value was replaced" in warning for warning in report["warnings"])
    assert "values were replaced" not in json.dumps(report) and are_intact(tmp_path)


def test_scan_stops_the_job_and_says_that_it_checked_nothing(tmp_path, python):
    write_script(tmp_path, with_files(tmp_path) + "print('training')")
    done = cudatriage("scan", "-o", "report.json", "--", python, "train.py", cwd=tmp_path)
    report = saved_report(tmp_path)
    assert done.returncode == 125 and "training" not in done.stdout and are_intact(tmp_path)
    assert report["verdict"].startswith("Nothing could be checked")
    assert "needs Python 3.9 and torch 2.1" in report["warnings"][0]
    assert report["next_step"]["command"] == f"cudatriage run -- {python} train.py"


def test_watch_replaces_nothing_and_claims_nothing(tmp_path, python):
    source = """
        import os, torch
        print({type(f).__name__ for f in (open, os.remove, torch.embedding, torch.zeros)})
        print(torch.cuda.is_available(), "CUDA_LAUNCH_BLOCKING" in os.environ)
    """
    write_script(tmp_path, source)
    done = cudatriage("watch", "-o", "report.json", "--", python, "train.py", cwd=tmp_path)
    report = saved_report(tmp_path)
    assert (done.returncode, done.stdout) == (0, "{'builtin_function_or_method'}\nFalse False\n")
    assert report["verdict"].startswith("The job ran without checks")
    assert "no check failed" not in json.dumps(report)


def test_under_env_a_failed_job_on_the_cpu_is_undone(tmp_path, each_python):
    write_script(tmp_path, with_files(tmp_path) + "{}['key']")
    done = under_env(tmp_path, [each_python, "train.py"])
    assert done.stderr.endswith("KeyError: 'key'\n") and are_intact(tmp_path)


def test_any_file_calls_can_be_undone(tmp_path, each_python):
    # Only the probe runs on an old Python, and not the package around it.
    (tmp_path / "cudatriage").mkdir()
    (tmp_path / "cudatriage/probe").symlink_to(ROOT / "cudatriage/probe")
    program = ROOT / "tests/rerun/random_file_calls.py"
    command = [each_python, "-B", program, tmp_path / "files", "0", "100"]
    done = subprocess.run(command, env=environment(PYTHONPATH=str(tmp_path)), capture_output=True)
    assert done.stdout == b"done\n", done.stderr.decode()
