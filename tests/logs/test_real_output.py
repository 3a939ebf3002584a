"""Tracebacks, dumps and progress bars as the real tools print them."""

import subprocess
import sys

import pytest

from cudatriage import triage
from tests.support import environment, run_alone, write_script

FAILING = """
    def look_up():
        raise IndexError("index out of range in self")

    def main():
        look_up()
"""


def output_of(folder, *command):
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment(IPYTHONDIR=str(folder), COLUMNS="60", PYTHONIOENCODING="utf-8"),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=200,
    )
    log = folder / "job.log"
    log.write_bytes(done.stdout)
    return triage(log)


@pytest.mark.parametrize(
    "command",
    [
        ["-c", "import job; job.main()"],
        ["-m", "IPython", "--colors=linux", "-c", "import job; job.main()"],
        ["-c", "import job, rich.traceback; rich.traceback.install(); job.main()"],
    ],
    ids=["python", "ipython", "rich"],
)
def test_each_traceback_style_gives_the_deepest_frame(tmp_path, command):
    script = write_script(tmp_path, FAILING, "job.py")
    report = output_of(tmp_path, sys.executable, *command)
    frame = report.traceback.user_frame
    assert [event.signature for event in report.events] == ["index-select-host"]
    assert (frame.file, frame.line, frame.function) == (str(script), 2, "look_up")
    assert frame.code.startswith("raise IndexError(")


@pytest.mark.parametrize("style", ["auto", "long", "short"])
def test_pytest_gives_the_frame_and_the_first_test_that_died(tmp_path, style):
    source = """
        def wait():
            raise RuntimeError("CUDA error: device-side assert triggered")

        def step():
            wait()

        def test_ordinary():
            assert 1 == 2

        class TestModel:
            def test_lookup(self):
                step()

        def test_later():
            wait()
    """
    write_script(tmp_path, source, "test_job.py")
    report = output_of(tmp_path, sys.executable, "-m", "pytest", f"--tb={style}", "test_job.py")
    frames = [(frame.function, frame.line) for frame in report.traceback.frames]
    assert frames == [("test_lookup", 12), ("step", 5), ("wait", 2)]
    assert report.next_step.command.endswith("-m pytest test_job.py::TestModel::test_lookup")
    assert "test_job.py::TestModel::test_lookup" in report.events[0].causes[0].fix


def test_faulthandler_names_the_thread_that_died(tmp_path):
    source = """
        import ctypes, threading, time

        def idle():
            time.sleep(60)

        threading.Thread(target=idle, daemon=True).start()
        ctypes.string_at(0)
    """
    write_script(tmp_path, source)
    report = output_of(tmp_path, sys.executable, "-X", "faulthandler", "train.py")
    assert report.events[0].family == "segfault"
    assert (report.traceback.user_frame.line, report.traceback.misleading) == (7, False)


def test_so_does_a_dump_of_that_thread_alone(tmp_path):
    source = (
        "import ctypes, faulthandler\nfaulthandler.enable(all_threads=False)\nctypes.string_at(0)"
    )
    write_script(tmp_path, source)
    report = output_of(tmp_path, sys.executable, "train.py")
    assert (report.traceback.user_frame.line, report.traceback.misleading) == (3, False)


def test_tqdm_gives_the_loss_by_step(tmp_path):
    source = """
        from tqdm import trange

        for step in (bar := trange(6, mininterval=0, miniters=1)):
            bar.set_postfix(loss=1 / (step + 1) if step < 4 else float("nan"), refresh=False)
    """
    write_script(tmp_path, source)
    (loss,) = output_of(tmp_path, sys.executable, "train.py").metrics
    assert loss.points[:2] == ((1, 1.0), (2, 0.5))
    assert loss.diverged_at == 5


def test_the_installed_torchs_cpu_errors_have_their_kernels_families(tmp_path):
    calls = {
        "F.cross_entropy(x, torch.tensor([0, 3]))": "class-target",
        "F.multi_margin_loss(x, torch.tensor([0, 3]))": "class-target",
        "F.binary_cross_entropy(x + 2, x)": "bce-input",
        "F.binary_cross_entropy(x, x + 2)": "bce-target",
        "F.embedding(bad, x)": "index-select",
        "F.embedding_bag(bad[None], x)": "index-select",
        "x.gather(1, bad[None])": "gather-scatter",
        "F.one_hot(bad, 3)": "gather-scatter",
        "x[bad]": "tensor-index",
        "x.take(bad)": "tensor-index",
        "torch.multinomial(x / 0, 1)": "probability",
        "torch.bernoulli(x + 2)": "probability",
        "x.masked_scatter(x == 0, x[0])": "size-mismatch",
        "bad.repeat_interleave(bad, output_size=2)": "size-mismatch",
        "torch._assert_async(x[0, 0])": "other-assert",
        "x @ x": None,
    }
    source = f"""
        import traceback, torch, torch.nn.functional as F

        x, bad = torch.zeros(2, 3), torch.tensor([9])
        for number, call in enumerate({list(calls)}):
            try:
                eval(call)
            except Exception:
                with open(f"{{number}}.txt", "w") as log:
                    traceback.print_exc(file=log)
    """
    write_script(tmp_path, source)
    run_alone(tmp_path / "train.py")
    reports = [triage(tmp_path / f"{number}.txt") for number in range(len(calls))]
    families = [report.events[0].family if report.events else None for report in reports]
    assert families == list(calls.values())


@pytest.mark.slow
def test_torchrun_as_one_stream_and_as_a_folder_of_ranks(tmp_path):
    source = """
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        labels = torch.tensor([0, 7 * dist.get_rank()])
        loss = torch.nn.functional.cross_entropy(torch.zeros(2, 3), labels)
        dist.all_reduce(loss)
    """
    write_script(tmp_path, source)
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--tee=3"]
    joined = output_of(tmp_path, "torchrun", *launch, "--log-dir=ranks", "train.py")
    for report in joined, triage(tmp_path / "ranks"):
        assert [e.signature for e in report.events if e.role != "after-effect"] == [
            "class-target-host"
        ]
        assert (report.ranks[0].rank, report.ranks[0].state) == (1, "root")
        assert report.traceback.user_frame.line == 5
    assert "launcher-exit" in [event.signature for event in joined.events]
