"""When a further attempt may start unasked, and what is said of the original crash."""

import dataclasses

import pytest

from cudatriage import triage
from cudatriage.api.read_logs import gather, text_source
from cudatriage.diagnosis import signature_files
from cudatriage.diagnosis.from_runs import run_report
from cudatriage.diagnosis.from_runs.original_log import compared, lateness
from cudatriage.diagnosis.from_runs.run_report import summarize
from cudatriage.facts.run_facts import AttemptResult, Ending, Process
from cudatriage.probe.protocol.pinpoint import Pinpoint
from cudatriage.probe.protocol.records import Finding, Identity
from cudatriage.probe.protocol.settings import Conditions, Settings
from cudatriage.runner import planning, process_tree
from cudatriage.runner.command import rerun_line
from tests.rerun.jobs import LOSS_ASSERT
from tests.support import run_script

DATABASE = signature_files.load()
GB = 2**30
FIRST = Settings("out", seed=7)
AGAIN = rerun_line(["python", "my train.py"])
FINDING = Finding(
    "class-target", Pinpoint("cross_entropy", "target", value=9, limit=5, step=40), trace_from=39
)
COMPILED_ASSERT = (
    "/tmp/torchinductor_me/ab/cab.py:41: unknown: block: [0,0,0], thread: [0,0,0] "
    "Assertion `index out of bounds: 0 <= tmp4 < 50` failed.\n"
)


@pytest.fixture
def ten_gigabytes_free(monkeypatch):
    monkeypatch.setattr(planning, "memory_room", lambda: process_tree.MemoryRoom(10 * GB, 16 * GB))


def attempt(log="", ending=(), **facts):
    identity = Identity("job", "launch", 1, "host", 1, "name")
    facts = {"device": "cuda", "checking": True, "steps": 40, **facts}
    ending = dataclasses.replace(Ending(1, 10.0), **dict(ending))
    output = tuple(gather([text_source(log)], DATABASE))
    return AttemptResult((Process(identity, 0, 0, **facts),), Conditions(seed=7), ending, output)


def judge(attempts):
    return run_report.judge(attempts, DATABASE)


def plan_next_attempt(judgement, settings, trace):
    return planning.plan_next_attempt(judgement.attempts[-1], judgement.open_crash, settings, trace)


def test_a_device_fault_goes_to_the_cpu_and_stops_just_past_its_step(ten_gigabytes_free):
    plan = plan_next_attempt(judge([attempt(LOSS_ASSERT, device_bytes=4 * GB)]), FIRST, "auto")
    assert (plan.kind, plan.obstacle) == ("CPU", None)
    assert plan.settings == Settings("out", attempt=2, device="cpu", seed=7, max_steps=42)


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"ending": {"seconds": 301}}, "resume from its last checkpoint"),
        ({"ending": {"outside_signal": "SIGTERM"}}, "signal"),
        ({"ending": {"peak_bytes": 2 * GB}, "device_bytes": 4 * GB}, "6.0 GB, over half"),
        ({"rank": 0, "world_size": 2}, "other nodes"),
    ],
)
def test_what_keeps_it_from_starting(ten_gigabytes_free, facts, words):
    plan = plan_next_attempt(judge([attempt(LOSS_ASSERT, **facts)]), FIRST, "auto")
    assert words in plan.obstacle
    assert AGAIN(plan.options) == "cudatriage run --device cpu --seed 7 -- python 'my train.py'"


def test_nothing_follows_a_lack_of_memory():
    log = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
    judgement = judge([attempt(log)])
    assert judgement.best.family == "out-of-memory"
    assert plan_next_attempt(judgement, FIRST, "always") is None
    assert judge([attempt(log, ending={"status": 0})]).best is None  # the job handled it


def test_trace_always_outweighs_time_but_not_other_nodes():
    slow = judge([attempt(finding=FINDING, ending={"seconds": 4000})])
    assert plan_next_attempt(slow, FIRST, "never") is None
    assert "67 minutes" in plan_next_attempt(slow, FIRST, "auto").obstacle
    plan = plan_next_attempt(slow, FIRST, "always")
    assert (plan.obstacle, plan.settings.trace_from) == (None, 39)
    one_node = judge([attempt(finding=FINDING, rank=0, world_size=2)])
    assert "other nodes" in plan_next_attempt(one_node, FIRST, "always").obstacle


def held_against(log, result):
    judgement = judge([result])
    return compared(
        summarize(judgement, AGAIN), triage(log), judgement.best, result, AGAIN, DATABASE
    )


def test_a_compiled_crash_that_is_gone_points_at_the_compiler():
    report = held_against(COMPILED_ASSERT, attempt(ending={"status": 0}))
    assert "did not come back" in report.verdict
    assert "--keep-compile" in report.next_step.command


@pytest.mark.parametrize(("now", "differs"), [("2.1.2", False), ("2.13.0", True)])
def test_a_version_differs_unless_the_log_gives_its_start(now, differs):
    result = attempt(ending={"status": 0}, environment={"torch": now})
    notes = held_against(f"PyTorch version: 2.1\n{LOSS_ASSERT}", result).notes
    assert (f"It had torch {now}, not 2.1." in notes[0]) == differs


def test_a_different_failure_may_be_our_doing():
    finding = dataclasses.replace(FINDING, family="index-select")
    assert (
        "may be the rerun's doing"
        in held_against(LOSS_ASSERT, attempt(finding=finding)).warnings[0]
    )
    assert held_against(COMPILED_ASSERT, attempt(finding=finding)).warnings == ()


def test_a_late_crash_is_best_resumed():
    progress = "".join(f"step {step} loss 1.5\n" for step in range(0, 90_001, 10_000))
    assert "after step 90,000" in lateness(triage(progress + LOSS_ASSERT))
    assert lateness(triage(LOSS_ASSERT)) is None


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/slurm/job/step", "slurm/job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/docker/abc\n3:cpu:/docker/abc",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_control_groups_limit_counts_but_not_its_cache(tmp_path, membership, folder, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    group = tmp_path / "sys/fs/cgroup" / folder
    (group / "step").mkdir(parents=True)
    (group / "step/memory.max").write_text("max\n")
    (group / files[0]).write_text("1000\n")
    (group / files[1]).write_text("900\n")
    (group / "memory.stat").write_text(f"anon 600\n{files[2]} 300\n")
    assert process_tree.memory_room(tmp_path) == process_tree.MemoryRoom(free=400, total=1000)


def test_a_cpu_attempt_is_ended_before_the_machine_runs_out(tmp_path):
    # The supervisor is told of a machine that is all but full; the job is a real one.
    (tmp_path / "sitecustomize.py").write_text(
        "import collections, psutil\n"
        "Memory = collections.namedtuple('Memory', 'available total')\n"
        "psutil.virtual_memory = lambda: Memory(2**20, 2**30)\n"
    )
    source = "import time, torch\ntime.sleep(60)"
    done, report = run_script(tmp_path, source, env={"PYTHONPATH": str(tmp_path)}, fresh=True)
    assert (done.returncode, report["attempts"][0]["outcome"]) == (125, "memory")
