"""A rerun never costs a file, and is kept or undone whole."""

import contextlib
import os
import shlex
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from cudatriage.runner.file_listener import SWITCH, is_available
from tests.rerun.jobs import LOSS_ASSERT, saved_report, started, wait_until
from tests.simulator import SIMULATOR
from tests.support import cudatriage, environment, run_script, write_script

LARGE = b"weights " * 200_000
ORIGINALS = {
    "last.pt": LARGE,
    "previous.pt": LARGE + b"older",
    "small.ckpt": b"small",
    "appended.ckpt": LARGE,
    "unnamed": b"PK\x03\x04 archive/data.pkl",
    "final/model.safetensors": LARGE,
    "final/config.json": b"{}",
    "runs/checkpoint-9/optimizer.bin": LARGE,
    "runs/checkpoint-9/notes/why": b"best so far",
    "runs/checkpoint-9/_SUCCESS": b"",
    "old/weights/1.pth": b"small",
    "old/train.log": b"loss 0.1",
}
VANDAL = """
import os, pathlib, shutil
os.rename("last.pt", "previous.pt")
open("previous.pt", "wb").write(b"through the old name's inode")
open("draft.tmp", "wb").write(b"junk")
os.replace("draft.tmp", "last.pt")
pathlib.Path("small.ckpt").write_bytes(b"junk")
open("appended.ckpt", "ab").write(b"junk")
os.remove("unnamed")
os.remove("final/model.safetensors")
pathlib.Path("final/config.json").write_text("junk")
pathlib.Path("final/pytorch_model.bin").write_text("junk")
shutil.rmtree("runs")
os.makedirs("runs/checkpoint-10")
pathlib.Path("runs/checkpoint-10/rng").write_text("junk")
os.rename("old", "older")
os.remove("best.pt")
os.symlink("small.ckpt", "best.pt")
print(open("last.pt").read(), os.path.exists("runs/checkpoint-9"))
raise SystemExit(3)
"""
FAIL = "\nraise SystemExit(3)"
CRASH = """
import torch
torch.nn.functional.cross_entropy(torch.zeros(2, 5).cuda(), torch.tensor([1, 0]).cuda() - 1)
"""


@pytest.fixture(autouse=True, params=[True, False], ids=["listener", "no listener"])
def listener(request, monkeypatch):
    if request.param and not is_available():
        pytest.skip("this system has no seccomp notifications")
    monkeypatch.setenv(SWITCH, str(int(request.param)))
    return request.param


def lay_out(folder, files=ORIGINALS):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def contents(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    ours = ("out", ".cudatriage", "train.py", "report.json")
    return {str(path): (folder / path).read_bytes() for path in paths if path.parts[0] not in ours}


def test_every_file_call_is_undone_without_a_copy(tmp_path, listener):
    lay_out(tmp_path)
    (tmp_path / "best.pt").symlink_to("last.pt")
    os.link(tmp_path / "small.ckpt", tmp_path / "twin.ckpt")
    os.utime(
        tmp_path / "unnamed", (time.time() + 30,) * 2
    )  # written by a host whose clock is ahead
    before, inode = contents(tmp_path), (tmp_path / "last.pt").stat().st_ino
    done, report = run_script(tmp_path, VANDAL, "--run-dir", "out")
    assert (done.returncode, done.stdout) == (3, "junk False\n")
    assert contents(tmp_path) == before
    assert (tmp_path / "last.pt").stat().st_ino == inode or not listener
    assert os.readlink(tmp_path / "best.pt") == "last.pt"
    assert not (tmp_path / "runs/checkpoint-10").exists()
    assert next((tmp_path / "out").rglob("small.ckpt")).read_bytes() == b"junk"
    assert any(str(tmp_path / "out/kept") in note for note in report["notes"])
    assert {file["outcome"] for file in report["files"]} == {"undone"}


def outcomes(report):
    return {Path(f["path"]).name: (f["change"], f["outcome"]) for f in report["files"]}


def test_a_job_that_finishes_keeps_all_that_it_wrote_and_the_originals_can_be_had_back(tmp_path):
    files = {"train.log": LARGE, "vocab.pkl": b"old", "ids.npy": LARGE, "untouched.pt": LARGE}
    lay_out(tmp_path, files)
    source = """
        open("train.log", "a").write("two")
        for name in ("vocab.pkl", "ids.npy", "model.pt"):
            open(name, "w").write("new")
        open("untouched.pt", "r+b").close()
        """
    _, report = run_script(tmp_path, source, "--run-dir", "out")
    new = dict.fromkeys(("vocab.pkl", "ids.npy", "model.pt"), b"new")
    assert contents(tmp_path) == files | new | {"train.log": LARGE + b"two"}
    assert outcomes(report) == {
        "train.log": ("appended", "kept"),
        "vocab.pkl": ("changed", "kept"),
        "ids.npy": ("changed", "kept"),
        "model.pt": ("created", "kept"),
    }
    assert not list((tmp_path / "out").rglob("train.log"))  # its length is enough
    assert cudatriage("env", "--run-dir", tmp_path / "out", "--restore").returncode == 0
    assert contents(tmp_path) == files


def test_new_downloads_stay_and_nothing_else_under_a_cache_folder_does(tmp_path):
    lay_out(tmp_path, {"project/model.pt": b"good", "poetry.lock": b"good"})
    source = """
        import pathlib
        for name in (
            "hub/models--bert/blobs/3f", ".cache/features.pt", "project/model.pt", "poetry.lock"
        ):
            pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(name).write_text("new")
        raise SystemExit(3)
        """
    run_script(tmp_path, source, env={"HF_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)})
    assert contents(tmp_path) == {
        "hub/models--bert/blobs/3f": b"new",
        "project/model.pt": b"good",
        "poetry.lock": b"good",
    }


@pytest.mark.slow
def test_what_a_downloader_fetches_stays_wherever_it_goes_unless_it_replaces_a_file(tmp_path):
    lay_out(tmp_path, {"source": b"fetched", "mine": b"mine"})
    source = """
        import pathlib, torch
        for name in ("new", "mine"):
            torch.hub.download_url_to_file(pathlib.Path("source").absolute().as_uri(), name)
        raise SystemExit(3)
        """
    run_script(tmp_path, source)
    assert contents(tmp_path) == {"source": b"fetched", "new": b"fetched", "mine": b"mine"}


@pytest.mark.parametrize("job", ["echo start > crash.log; exit 3", "rm crash.log; exit 3"])
def test_the_crash_log_survives_a_shell(tmp_path, job):
    (tmp_path / "crash.log").write_text(LOSS_ASSERT)
    cudatriage("run", "--log", "crash.log", "--", "sh", "-c", job, cwd=tmp_path)
    assert (tmp_path / "crash.log").read_text() == LOSS_ASSERT


def test_a_log_that_another_job_adds_to_is_left_as_it_is(tmp_path):
    (tmp_path / "crash.log").write_text(LOSS_ASSERT)
    with started(tmp_path, "print('up'); input()" + FAIL, "--log", "crash.log") as run:
        run.stdout.readline()
        with open(tmp_path / "crash.log", "a") as log:
            log.write("on\n")
        run.communicate("\n")
    assert (tmp_path / "crash.log").read_text() == LOSS_ASSERT + "on\n"
    assert saved_report(tmp_path)["files"] == []


@pytest.mark.parametrize("existed", [True, False])
def test_only_the_jobs_own_rows_leave_a_file_that_another_appends_to(tmp_path, existed):
    old = "old\n" * existed
    lay_out(tmp_path, {"results.csv": old.encode()} if existed else {})
    source = """
        log = open("results.csv", "a", buffering=1)
        while row := input():
            print(row, file=log)
            print(flush=True)
        raise SystemExit(3)
        """
    with started(tmp_path, source) as run, contextlib.ExitStack() as stack:
        for number in range(20):
            print(f"row {number % 2}", file=run.stdin, flush=True)
            run.stdout.readline()
            other = stack.enter_context(open(tmp_path / "results.csv", "a", buffering=1))
            other.write(f"row {number}\n")
        run.communicate("\n")
        other.write("later\n")
    others = "".join(f"row {number}\n" for number in range(20))
    assert (tmp_path / "results.csv").read_text() == f"{old}{others}later\n"
    (change,) = saved_report(tmp_path)["files"]
    assert Path(change["other_version"]).read_text() == "row 0\nrow 1\n" * 10


NATIVE_WRITERS = """
import h5py, lmdb, pandas, sqlite3, sys
rows = list(range(int(sys.argv[1]) if sys.argv[1:] else 3))
pandas.DataFrame({"p": rows}).to_parquet(f"{FOLDER}/p.parquet")
with h5py.File(f"{FOLDER}/p.h5", "a") as file:
    file.pop("p", None)
    file["p"] = rows
with lmdb.open(f"{FOLDER}/p.lmdb", map_size=2**36, writemap=True).begin(write=True) as change:
    change.put(b"rows", b"%d" % len(rows))
with sqlite3.connect(f"{FOLDER}/p.db") as database:
    database.execute("pragma journal_mode = wal")
    database.execute("drop table if exists p")
    database.execute("create table p as select ? as n", [len(rows)])
sys.exit(3)
"""


def test_what_native_code_writes_outside_the_working_folder_is_undone(tmp_path):
    h5py, lmdb, pandas = map(pytest.importorskip, ("h5py", "lmdb", "pandas"))
    work, results = tmp_path / "work", tmp_path / "results"
    work.mkdir(), results.mkdir()
    source = f"FOLDER = {str(results)!r}{NATIVE_WRITERS}"
    subprocess.run([sys.executable, "-c", source, "800"])
    done, _ = run_script(work, source)
    assert done.returncode == 3, done.stderr
    assert len(pandas.read_parquet(results / "p.parquet")) == 800
    assert len(h5py.File(results / "p.h5")["p"]) == 800
    assert lmdb.open(str(results / "p.lmdb")).begin().get(b"rows") == b"800"
    assert sqlite3.connect(results / "p.db").execute("select n from p").fetchall() == [(800,)]


WRAPPER = """
OUT=${1:-out_dir}
rm -rf "$OUT"; mkdir -p "$OUT/logs"
python train.py > "$OUT"/logs/train.log
cp "$OUT"/*.pt ../release/
echo done >> history.txt
mv notes.txt notes.old && exit 3
"""


def test_what_a_wrapper_and_a_subprocess_do_is_undone(tmp_path):
    work = tmp_path / "work"
    files = ("out_dir/model.pt", "out_dir/a/b", "history.txt", "notes.txt", "../old/1.pt")
    work.mkdir()
    lay_out(work, dict.fromkeys([*files, "../release/model.pt"], LARGE))
    write_script(work, WRAPPER, "train.sh")
    source = "import os\nopen('out_dir/model.pt', 'w').write('junk')\nos.system('rm -r ../old')"
    write_script(work, source)
    before = contents(work) | contents(tmp_path / "release") | contents(tmp_path / "old")
    assert cudatriage("run", "bash", "train.sh", cwd=work).returncode == 3
    assert contents(work) | contents(tmp_path / "release") | contents(tmp_path / "old") == before
    assert not (work / "out_dir/logs").exists()


def test_the_original_survives_a_writer_that_nothing_knows(tmp_path, listener):
    lay_out(tmp_path, {"results/p.bin": b"good"})
    source = "import ctypes\nctypes.CDLL(None).creat(b'results/p.bin', 0o644)" + FAIL
    _, report = run_script(tmp_path, source, "--run-dir", "out")
    if not listener:  # it cannot be told from another job's doing
        assert outcomes(report) == {"p.bin": ("changed", "left-alone")}
        cudatriage(*shlex.split(report["warnings"][0].partition(": cudatriage ")[2]))
    assert contents(tmp_path) == {"results/p.bin": b"good"}


@pytest.mark.parametrize("listener", [True], indirect=True)
def test_a_checkpoint_that_another_job_saves_between_two_of_ours_is_the_one_put_back(tmp_path):
    lay_out(tmp_path, {"model.pt": b"original"})
    save = "open('model.pt', 'w').write('junk'); open('saved', 'w')\n"
    with started(tmp_path, f"{save}input()\n{save}{FAIL}") as run:
        wait_until((tmp_path / "saved").exists)
        (tmp_path / "model.pt").write_text("from the real job")
        run.communicate("\n")
    assert (tmp_path / "model.pt").read_text() == "from the real job"
    assert next(tmp_path.glob(".cudatriage/*/kept/*/earlier/**/model.pt")).read_text() == "original"


@pytest.mark.parametrize("listener", [True], indirect=True)
def test_files_that_a_running_job_has_open_go_on_being_its_own(tmp_path):
    source = "open('train.log', 'w').write('junk')\nopen('shared.db', 'r+').write('junk')"
    with open(tmp_path / "train.log", "w", 1) as log, open(tmp_path / "shared.db", "w", 1) as data:
        log.write("one\n"), data.write("real\n")
        _, report = run_script(tmp_path, source, "--keep-going")
        log.write("two\n")
    assert contents(tmp_path) == {"train.log": b"one\ntwo\n", "shared.db": b"real\n"}
    assert "another process has it open for writing" in str(report["warnings"])


def saving(folder, name):
    """A run whose job overwrites model.pt, and fails once it is given a line of input."""
    source = f"open('model.pt', 'w').write('{name}')\nopen('{name}', 'w').close()\ninput(){FAIL}"
    write_script(folder, source, f"{name}.py")
    return started(folder, "", command=(sys.executable, f"{name}.py"))


def test_a_file_that_another_process_changed_is_left_alone(tmp_path):
    lay_out(tmp_path, {"model.pt": b"original"})
    with saving(tmp_path, "a") as run:
        wait_until((tmp_path / "a").exists)
        (tmp_path / "model.pt").write_text("from the real job")
        run.communicate("\n")
    assert (tmp_path / "model.pt").read_text() == "from the real job"
    report = saved_report(tmp_path)
    assert outcomes(report)["model.pt"] == ("changed", "left-alone")
    assert Path(report["files"][0]["other_version"]).read_text() == "original"


@pytest.mark.parametrize("order", [1, -1])
def test_overlapping_runs_leave_the_original(tmp_path, order):
    lay_out(tmp_path, {"model.pt": LARGE})
    with saving(tmp_path, "a") as first:
        wait_until((tmp_path / "a").exists)
        with saving(tmp_path, "b") as second:
            wait_until((tmp_path / "b").exists)
            for run in (first, second)[::order]:
                run.communicate("\n")
    assert (tmp_path / "model.pt").read_bytes() == LARGE
    assert sorted(p.read_text() for p in tmp_path.glob(".cudatriage/**/model.pt")) == ["a", "b"]


RESUMES = """
import os, sqlite3, torch
os.makedirs("runs/one")
open("results.csv", "a").write("row\\n")
with sqlite3.connect("runs.db") as database:
    database.execute("create table if not exists runs (n)")
    database.execute("insert into runs values (1)")
weights = torch.zeros(2, 5, requires_grad=True, device=os.environ["DEVICE"])
optimizer = torch.optim.SGD([weights], 0.1)
for step in range(torch.load("last.pt"), 9):
    labels = torch.tensor([2, int(step < 6)]).to(weights.device) - 1
    torch.nn.functional.cross_entropy(weights, labels).backward()
    optimizer.step()
    torch.save(step + 1, "last.pt")
"""


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_second_attempt_starts_from_the_first_ones_files(tmp_path, on_gpu):
    import torch

    torch.save(2, tmp_path / "last.pt")
    (tmp_path / "results.csv").write_text("old\n")
    env = {**SIMULATOR, "DEVICE": "sim"} if on_gpu else {"DEVICE": "cuda"}
    _, report = run_script(tmp_path, RESUMES, env=env)
    assert (report["pinpoint"]["step"], report["pinpoint"]["origin"]["op"]) == (4, "sub")
    # What a first attempt on the GPU wrote stays, and nothing of the second's does.
    assert torch.load(tmp_path / "last.pt") == (6 if on_gpu else 2)
    assert (tmp_path / "results.csv").read_text() == "old\n" + "row\n" * on_gpu
    assert (tmp_path / "runs/one").is_dir() == on_gpu
    assert (tmp_path / "runs.db").exists() == on_gpu


@pytest.mark.slow
def test_under_env_each_job_is_kept_or_undone_alone(tmp_path):
    write_script(tmp_path, "import torch\nopen('first', 'w').close()", "healthy.py")
    write_script(tmp_path, "open('second', 'w').close()" + CRASH)
    script = 'eval "$(cudatriage env --run-dir out)"; python healthy.py; python train.py'
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env=environment(SLURM_JOB_ID="7"))
    assert sorted(contents(tmp_path)) == ["first", "healthy.py"]


def test_what_version_0_1_0_kept_can_be_restored(tmp_path):
    """That version's layout: originals under before/, and each new path in a file named by hash."""
    import hashlib

    new = str(tmp_path / "checkpoint-9")
    kept = {
        "out/cudatriage.json": b'{"format": 1}',
        f"out/kept/ab-1/before{tmp_path}/model.pt": b"original",
        f"out/kept/ab-1/new/{hashlib.sha256(new.encode()).hexdigest()[:32]}": new.encode(),
    }
    lay_out(tmp_path, kept | {"model.pt": b"junk", "checkpoint-9/rng.pth": b"junk"})
    assert "replaced or removed model.pt" in cudatriage(tmp_path / "out").stdout
    done = cudatriage("env", "--run-dir", tmp_path / "out", "--restore")
    assert f"restored {tmp_path / 'model.pt'}" in done.stdout
    assert contents(tmp_path) == {"model.pt": b"original"}


def test_the_job_cannot_clear_away_what_is_kept(tmp_path):
    lay_out(tmp_path, {"work/model.pt": LARGE})
    source = "import shutil\nshutil.rmtree('work')"
    done, _ = run_script(tmp_path, source, "--run-dir", "work/triage")
    assert "it holds the originals of your files" in done.stderr
    assert (tmp_path / "work/model.pt").read_bytes() == LARGE


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a second file system")
def test_a_checkpoint_on_another_file_system_is_linked_there(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        lay_out(Path(other), {"ckpt/model.pt": LARGE})
        inode = os.stat(f"{other}/ckpt/model.pt").st_ino
        run_script(
            tmp_path, f"import shutil\nshutil.rmtree('{other}/ckpt'){FAIL}", "--run-dir", "out"
        )
        assert os.stat(f"{other}/ckpt/model.pt").st_ino == inode
        assert Path(other, "ckpt/model.pt").read_bytes() == LARGE
        assert not list(Path("/dev/shm").glob(f".cudatriage-kept/*/*{other}"))


def test_a_huge_sparse_file_that_is_opened_for_update_is_kept_at_its_true_size(tmp_path):
    for name in ("read.bin", "edited.bin"):
        with open(tmp_path / name, "wb") as sparse:
            sparse.write(b"good")
            sparse.truncate(2**40)
    source = "open('read.bin', 'r+b').read(1)\nopen('edited.bin', 'r+b').write(b'junk')"
    _, report = run_script(tmp_path, source + FAIL, "--run-dir", "out")
    assert outcomes(report) == {"edited.bin": ("changed", "undone")}
    with open(tmp_path / "edited.bin", "rb") as restored:
        assert (restored.read(5), restored.seek(0, os.SEEK_END)) == (b"good\0", 2**40)
    assert not list((tmp_path / "out").rglob("read.bin"))


@pytest.mark.slow
def test_native_writers_trainer_rotation_and_uploads(tmp_path):
    pytest.importorskip("transformers")
    earlier = ("weights", "scripted", "flat", "runs/checkpoint-1/model.safetensors")
    lay_out(
        tmp_path, dict.fromkeys(earlier, LARGE) | {"runs/checkpoint-1/trainer_state.json": b"{}"}
    )
    for name in ("runs/checkpoint-1", *earlier):
        os.utime(tmp_path / name, (1e9, 1e9))
    before = contents(tmp_path)
    done, report = run_script(
        tmp_path,
        """
        import os, huggingface_hub, safetensors.torch, torch
        from transformers import Trainer, TrainingArguments

        class Net(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels)}

        net = Net(2, 3)
        torch.save(net.state_dict(), "weights")
        torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), "scripted")
        safetensors.torch.save_file(net.state_dict(), "flat")
        rows = [{"x": torch.ones(2), "labels": 3 if n == 2 else 0} for n in range(4)]
        options = TrainingArguments(
            "runs", per_device_train_batch_size=1, num_train_epochs=1, save_steps=2,
            save_total_limit=1, report_to=[], disable_tqdm=True,
        )
        Trainer(net, options, train_dataset=rows).train()
        huggingface_hub.upload_file(path_or_fileobj="flat", path_in_repo="flat", repo_id="a/b")
        print("left:", os.listdir("runs"), os.environ["WANDB_MODE"])
        """,
        "--keep-going",
        env={"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
    )
    assert "left: ['checkpoint-4'] disabled" in done.stdout, done.stderr
    assert contents(tmp_path) == before
    assert os.listdir(tmp_path / "runs") == ["checkpoint-1"]
    assert (done.returncode, report["audit"]["samples"]) == (1, [2])
    assert "Uploads to the Hugging Face Hub were skipped." in report["attempts"][0]["changes"]
    assert "Do not use the weights" in done.stderr.splitlines()[0]
    assert any("Do not use the weights" in text for text in report["warnings"])


@pytest.mark.parametrize("file_system", ["with links", "without"])
def test_ranks_that_write_one_file_at_once_lose_nothing(tmp_path, file_system):
    files = {f"{number}.pt": LARGE if number % 2 else b"small" for number in range(30)}
    lay_out(tmp_path, files)
    source = """
        import multiprocessing, os

        if os.environ["FILE_SYSTEM"] == "without":
            os.link = lambda *paths: os.listdir(os.devnull)

        def save(barrier):
            for number in range(30):
                barrier.wait()
                with open(f"{number}.pt", "wb") as out:
                    out.write(b"junk")

        forking = multiprocessing.get_context("fork")
        barrier = forking.Barrier(4)
        for _ in range(4):
            forking.Process(target=save, args=(barrier,)).start()
        raise SystemExit(3)
        """
    done, _ = run_script(tmp_path, source, env={"FILE_SYSTEM": file_system})
    assert "Traceback" not in done.stderr
    assert contents(tmp_path) == files


def test_after_a_gpu_attempt_its_own_weights_stay_and_the_originals_can_be_had_back(tmp_path):
    lay_out(tmp_path, {"model.pt": LARGE})
    source = "import torch\ntorch.save(torch.ones(1), 'model.pt')"
    _, report = run_script(tmp_path, source, "--run-dir", "out", env=SIMULATOR)
    assert (tmp_path / "model.pt").read_bytes().startswith(b"PK")
    (warning,) = report["warnings"]
    assert str(next((tmp_path / "out").rglob("model.pt")).parent) in warning
    cudatriage(*shlex.split(warning.partition(": cudatriage ")[2]))
    assert (tmp_path / "model.pt").read_bytes() == LARGE


def test_a_librarys_temporary_file_is_none_of_the_users(tmp_path):
    (tmp_path / "tmp").mkdir()
    source = "import tempfile\ntempfile.mkstemp('.pickle')"
    _, report = run_script(tmp_path, source, "--keep-going", env={"TMPDIR": str(tmp_path / "tmp")})
    assert (len(list(tmp_path.glob("tmp/*.pickle"))), report["notes"]) == (1, [])
