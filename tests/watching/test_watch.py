"""`cudatriage watch` on the simulated GPU, where an error is heard steps after its kernel."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.probe.jobs import PRELUDE
from tests.rerun.jobs import BAD_RANK, LOOPBACK, SHIFTED_LABEL, is_gone, saved_report, wait_until
from tests.simulator import SIMULATOR
from tests.support import TOOL, cudatriage, run_alone, write_script

LOOP = """
labels = torch.arange(400) % 4 + 1
{plant}
net = nn.Linear(3, 5).to("sim")
optimizer = torch.optim.SGD(net.parameters(), 0.1)
data = TensorDataset(torch.eye(3).repeat(134, 1)[:400], labels)
for step, (x, y) in enumerate(DataLoader(data, 4)):
    x, y = x.to("sim", non_blocking=True), y.to("sim", non_blocking=True)
    {change}  # change
    loss = F.cross_entropy(net(x), y)  # site
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    {more}
print(loss.item(), net.weight.cpu().tolist(), torch.rand(1).item())
"""


def loop(plant="", change="pass", more="pass"):
    return LOOP.format(plant=plant, change=change, more=more)


def watch(folder, source, *options, command=(sys.executable,), env=SIMULATOR):
    write_script(folder, PRELUDE + textwrap.dedent(source))
    done = cudatriage(
        "watch", "-o", "report.json", *options, "--", *command, "train.py", cwd=folder, env=env
    )
    report = json.loads((folder / "report.json").read_text(encoding="utf-8"))
    assert len(report["attempts"]) == 1
    return done, report


def plain(folder, source):
    script = write_script(folder, PRELUDE + textwrap.dedent(source), "plain.py")
    return run_alone(script, env=SIMULATOR)


def test_a_healthy_job_ends_alike_and_an_ordinary_step_never_waits(tmp_path):
    more = "step in (10, 99) and print(torch.sim.synchronisations)"
    source = loop(
        change="x = F.dropout(x); y = torch.arange(5).to('sim', non_blocking=True)[y]", more=more
    )
    done, report = watch(tmp_path, source)
    early, late, result = done.stdout.splitlines()
    assert (done.returncode, report["events"], report["warnings"]) == (0, [], [])
    assert result == plain(tmp_path, source).stdout.splitlines()[-1]
    assert early == late


def test_a_new_value_gets_the_origin_before_the_device_dies(tmp_path):
    _, report = watch(tmp_path, loop("labels[333] = 0", "y = y - 1"))
    found = report["pinpoint"]
    assert (found["value"], found["step"], found["sample"]) == (-1, 83, 333)
    assert found["origin"]["code"].endswith("# change")


@pytest.mark.parametrize(
    ("change", "index", "value", "has_picture"),
    [
        ("y = y + (step == 60) * (y == 3) * 4", [2], 7, True),
        ("y = y.repeat(4000) + (step == 60); x = x.repeat(4000, 1)", [3], 5, False),
    ],
)
def test_a_copy_explains_an_error_that_is_heard_late(tmp_path, change, index, value, has_picture):
    done, report = watch(tmp_path, loop(change=change, more="step == 68 and loss.item()"))
    found = report["pinpoint"]
    assert "device-side assert triggered" in done.stderr and done.returncode == 1
    assert (found["index"], found["value"], found["step"]) == (index, value, 60)
    assert found["site"]["code"].endswith("# site") and bool(found["picture"]) == has_picture


def test_a_copy_names_the_sample_of_a_value_that_was_not_new(tmp_path):
    source = """
        rows = torch.arange(400).view(100, 4) % 7
        rows[:, 3] %= 4
        rows[77, 3] = 6
        table = torch.eye(4).to("sim")
        for batch in DataLoader(rows, 5):
            F.embedding(batch.to("sim", non_blocking=True)[:, 3], table)
        try:
            torch.sim.synchronize()
        except RuntimeError:
            raise SystemExit(3)
    """
    done, report = watch(tmp_path, source)
    assert (done.returncode, report["pinpoint"]["value"], report["pinpoint"]["sample"]) == (
        3,
        6,
        77,
    )


def test_sorted_labels_are_checked_as_they_reach_the_limit(tmp_path):
    source = """
        for y in DataLoader(torch.arange(300), 1):
            F.cross_entropy(torch.zeros(1, 250, device="sim"), y.to("sim") + 1)
    """
    found = watch(tmp_path, source)[1]["pinpoint"]
    assert (found["value"], found["sample"], found["origin"]["op"]) == (250, 249, "add")


def test_a_copy_tells_a_plain_batch_from_later_ones_like_it(tmp_path):
    source = """
        table = torch.eye(9).to("sim")
        for step, y in enumerate(DataLoader([0, 8] + [1, 1] * 30 + [7, 7] * 3, 2)):
            F.embedding(y.to("sim", non_blocking=True), table[:5] if step else table)
        torch.sim.synchronize()
    """
    found = watch(tmp_path, source)[1]["pinpoint"]
    assert (found["value"], found["sample"]) == (7, 62)


def test_a_copy_finds_the_place_in_a_token_file(tmp_path):
    source = """
        import numpy as np
        tokens = np.random.default_rng(0).integers(90, size=900).astype("uint16")
        tokens[500] = 95
        tokens.tofile("tokens.bin")
        def window(start):
            return np.memmap("tokens.bin", "uint16", "r")[start : start + 30].astype("int64")
        for start in range(0, 900, 30):
            F.embedding(torch.tensor(window(start)).to("sim"), torch.eye(90, device="sim"))
    """
    source = watch(tmp_path, source)[1]["pinpoint"]["source"]
    assert source["files"][0].endswith("tokens.bin") and source["offset"] == 500


@pytest.mark.slow
def test_a_copy_knows_that_generate_is_still_running(tmp_path):
    source = """
        import transformers as T
        model = T.GPT2LMHeadModel(T.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1))
        model.to("sim").generate(
            torch.tensor([[3], [4]]).to("sim"), max_new_tokens=5, eos_token_id=1, pad_token_id=9,
            prefix_allowed_tokens_fn=lambda row, ids: [row + 1],
        )
    """
    cause = watch(tmp_path, source)[1]["events"][0]["causes"][0]
    assert "generate fills finished rows with pad_token_id 9" in cause["summary"]


def test_an_op_that_is_not_checked_blames_no_other_and_gives_the_last_batches(tmp_path):
    fail = "step == 50 and torch.sim.fail('Custom.cu:1: f: Assertion `ok` failed.\\n')"
    source = loop(change=f"{fail}; y = y + (step == 51) * 9", more="step == 52 and loss.item()")
    _, report = watch(tmp_path, source)
    assert report["pinpoint"] is None
    assert "The last batches held samples 204, 205" in report["warnings"][0]


@pytest.mark.slow
def test_the_jobs_fate_is_its_own(tmp_path):
    source = """
        import os, subprocess, sys, time
        try:
            for y in DataLoader([0, 9], 2): F.one_hot(y.to("sim"), 3)
        except RuntimeError:
            time.sleep(6)
        open("saved.txt", "w").write(os.environ.get("CUDA_LAUNCH_BLOCKING", "unset"))
        quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(9)"], **quiet).pid)
    """
    done, report = watch(tmp_path, source)
    assert (tmp_path / "saved.txt").read_text() == "unset" and report["files"] == []
    assert not is_gone(done.stdout) and report["attempts"][0]["seed"] is None


def test_a_segfault_is_given_no_stale_step_and_no_unseen_tensor(tmp_path):
    done, report = watch(tmp_path, loop(more="step == 30 and __import__('ctypes').string_at(0)"))
    assert (report["events"][0]["family"], report["pinpoint"]["step"]) == ("segfault", None)
    assert "only the line" in done.stderr and "non-finite tensor" not in done.stderr


def test_no_gpu_is_made_up_unless_asked_for(tmp_path):
    assert watch(tmp_path, "print(torch.cuda.is_available())", env={})[0].stdout == "False\n"


def test_a_compiled_step_is_never_run_eagerly(tmp_path):
    source = """
        graphs = []
        def backend(graph, inputs):
            return lambda *args: (graphs.append(1), graph(*args))[1]
        net = torch.compile(nn.Embedding(50, 2), backend=backend, fullgraph=True)
        for ids in DataLoader(range(40), 4): net(ids)
        print(len(graphs))
    """
    assert watch(tmp_path, source, env={})[0].stdout == "10\n"


@pytest.mark.slow
def test_ranks_give_one_report(tmp_path):
    command = (
        "torchrun",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    )
    _, report = watch(tmp_path, BAD_RANK, "--device", "cpu", command=command, env=LOOPBACK)
    assert (report["pinpoint"]["rank"], report["pinpoint"]["value"], len(report["ranks"])) == (
        1,
        7,
        2,
    )


def test_env_watch_and_the_python_function(tmp_path):
    source = loop(change="y = y + (step == 60) * 4")
    printed = cudatriage("env", "--watch", "--format", "json", "--run-dir", tmp_path / "run").stdout
    variables = json.loads(printed)
    variables["PYTHONPATH"] += ":" + SIMULATOR["PYTHONPATH"]
    script = write_script(tmp_path, PRELUDE + source)
    run_alone(script, env=variables)
    verdict = "A label is 5, but cross_entropy needs 0 to 4."
    assert cudatriage(tmp_path / "run").stdout.startswith(verdict)
    assert verdict in plain(tmp_path, "import cudatriage; cudatriage.watch()\n" + source).stderr


@pytest.mark.slow
def test_a_job_in_the_background_is_followed_to_its_crash(tmp_path):
    write_script(tmp_path, "import time; time.sleep(3); print('awake')" + SHIFTED_LABEL)
    done = cudatriage(
        "watch",
        "--device",
        "cpu",
        "-o",
        "report.json",
        "sh",
        "-c",
        "python train.py &",
        cwd=tmp_path,
    )
    assert (done.returncode, done.stdout) == (1, "awake\n")
    assert saved_report(tmp_path)["pinpoint"]["sample"] == 13


@pytest.mark.slow
def test_another_program_in_the_background_can_print_after_watch_has_gone(tmp_path):
    script = "(while [ ! -e go ]; do sleep .1; done; echo late; touch done) &"
    with open(tmp_path / "printed", "w") as printed:
        command = [*TOOL, "watch", "sh", "-c", script]
        subprocess.run(command, cwd=tmp_path, stdout=printed, stderr=subprocess.DEVNULL, timeout=60)
    (tmp_path / "go").touch()
    wait_until(lambda: (tmp_path / "done").exists() and (tmp_path / "printed").read_text(), 20)
    assert (tmp_path / "printed").read_text() == "late\n"


def test_a_nearly_full_disk_is_left_to_the_job(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=5m", "none", tmp_path]).returncode:
        pytest.skip("it takes root to make a small disk")
    try:
        source = "import torch\nprint('x' * 2**21)\nopen('last.pt', 'wb').write(bytes(9 << 19))"
        write_script(tmp_path, source)
        done = cudatriage("watch", "python", "train.py", cwd=tmp_path)
        assert (done.returncode, (tmp_path / "last.pt").stat().st_size) == (0, 9 << 19)
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_nan_weights_are_not_blamed_on_a_checkpoint_that_nobody_saw(tmp_path):
    source = """
        net = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(40):
            loss = F.binary_cross_entropy(net(torch.ones(2, 1)).sigmoid(), torch.ones(2, 1))
            (loss + (net.bias * (step != 30)).abs().sqrt().sum()).backward()
            optimizer.step(); optimizer.zero_grad()
    """
    _, report = watch(tmp_path, source, "--device", "cpu", env={})
    (cause,) = report["events"][0]["causes"]
    assert "The weights have been non-finite since step 30." in cause["evidence"]
    assert report["pinpoint"]["origin"] is None


def test_a_traced_step_keeps_the_bits_of_singular_values(tmp_path):
    source = """
        for x in DataLoader(torch.randn(4, 40, 40), 2):
            found = [torch.linalg.svdvals(x), torch.linalg.eigvalsh(x), torch.linalg.cond(x)]
            found += [torch.linalg.matrix_norm(x, 2), torch.linalg.eigvals(x).real]
            weights = x.clone().requires_grad_()
            torch.linalg.svdvals(weights).sum().backward()
            print([hash(tuple(each.flatten().tolist())) for each in (*found, weights.grad)])
    """
    done, _ = watch(tmp_path, source, "--device", "cpu")
    assert done.stdout == plain(tmp_path, source).stdout != ""


def test_a_refusal_to_pin_memory_leaves_no_error_for_the_job(tmp_path):
    done, report = watch(tmp_path, loop(), env={**SIMULATOR, "SIM_REFUSES_PINNING": "1"})
    assert (done.returncode, done.stdout) == (0, plain(tmp_path, loop()).stdout)
    assert "would not pin memory" in report["warnings"][0]


def test_full_slots_survive_when_our_own_copy_hears_of_the_error(tmp_path):
    source = """
        table, ids = torch.eye(4).to("sim"), torch.tensor([[1], [4]]).to("sim")
        for n in range(800): F.embedding(ids[0], table)
        torch.sim.is_behind = True  # a copy on another stream, which never lands
        F.embedding(ids[0], table)
        torch.sim.is_behind = False
        F.embedding(ids[1], table)
        with contextlib.suppress(RuntimeError): torch.sim.synchronize()
        F.embedding(ids[0], table)
    """
    assert (
        watch(tmp_path, "import contextlib" + textwrap.dedent(source))[1]["pinpoint"]["value"] == 4
    )


@pytest.mark.parametrize("edges", [100, 20_000])
def test_a_broadcast_index_is_never_expanded(tmp_path, edges):
    source = f"""
        import resource
        def add(index, width):
            rows = torch.ones(1, 1).to("sim").expand(len(index), width)
            index = index.to("sim")[:, None].expand(-1, width)
            torch.zeros(5, width).to("sim").scatter_add_(0, index, rows)
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        index = torch.arange({edges}) % 5
        add(index, 2); before = peak()
        add(index, {20_000_000 // edges})
        print(peak() - before)
        index[[7, 9]] = 5
        add(index, 3)
        torch.sim.synchronize()
    """
    done, report = watch(tmp_path, source)
    found = report["pinpoint"]
    assert (found["shape"], found["index"], found["bad_count"]) == ([edges, 3], [7, 0], 6)
    assert int(done.stdout) < 50  # MB; the expanded index would take 160


def test_the_line_that_an_abort_interrupts_is_a_bystander(tmp_path):
    source = """
        import time
        torch.sim.fail("Custom.cu:1: f: block: [0,0,0], thread: [0,0,0] Assertion `ok` failed.\\n")
        torch.sim.start_collective()
        time.sleep(20)
    """
    _, report = watch(tmp_path, source)
    assert (report["pinpoint"], report["traceback"]["misleading"]) == (None, True)


# As Python 3.12.1 does once it has begun to exit.
NO_THREADS_AT_EXIT = """
import atexit, os, threading
def refuse(*_): raise RuntimeError("can't create new thread at interpreter shutdown")
atexit.register(lambda: (setattr(threading.Thread, "start", refuse), setattr(os, "fork", refuse)))
"""


def test_a_copy_is_read_at_exit_where_no_thread_can_start(tmp_path):
    source = loop(change="y = y + (step == 99) * 9").replace("print(loss", "#")
    assert watch(tmp_path, NO_THREADS_AT_EXIT + source)[1]["pinpoint"]["value"] == 10


@pytest.mark.slow
def test_a_rank_that_is_sent_its_batches_has_them_checked(tmp_path):
    source = """
        import accelerate
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return (torch.tensor(0 if n == 61 else n % 3 + 1) for n in range(80))
        options = accelerate.DataLoaderConfiguration(dispatch_batches=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=options)
        for y in accelerator.prepare(DataLoader(Stream(), 1)):
            y = y - 1  # origin
            F.cross_entropy(torch.zeros(1, 3), y)
    """
    ranks = ("torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    found = watch(tmp_path, source, command=ranks, env=LOOPBACK)[1]["pinpoint"]
    assert (found["rank"], found["value"]) == (1, -1)
    assert found["origin"]["code"].endswith("# origin")


@pytest.mark.slow
def test_the_made_up_gpu_runs_the_default_compiler(tmp_path):
    source = "print(torch.compile(nn.ReLU())(torch.ones(2).cuda()).tolist())"
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels")}
    done, _ = watch(tmp_path, source, "--device", "cpu", env=cache)
    assert (done.returncode, done.stdout) == (0, "[1.0, 1.0]\n"), done.stderr


@pytest.mark.slow
def test_of_two_aborted_ranks_only_the_guilty_one_is_told_of(tmp_path):
    source = """
        import os, time
        rank, table = int(os.environ["RANK"]), torch.eye(4).to("sim")
        F.embedding(torch.tensor([1, 1 + 6 * rank]).to("sim"), table)
        open(f"ready-{rank}", "w").close()
        while not os.path.exists(f"ready-{1 - rank}"): time.sleep(0.05)
        torch.sim.start_collective()
        time.sleep(30)
    """
    ranks = ("torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    _, report = watch(tmp_path, source, command=ranks, env={**SIMULATOR, **LOOPBACK})
    assert (report["pinpoint"]["rank"], report["pinpoint"]["value"]) == (1, 7)
    assert (report["ranks"][0]["rank"], report["warnings"]) == (1, [])
