"""Whole jobs that use a device as real ones do. Each runs on CUDA, and on the simulated device."""

import json
import shutil
import textwrap

import pytest

from tests.gpu.devices import BOTH, evidence_folder, variables
from tests.probe.jobs import PRELUDE
from tests.support import cudatriage, write_script

SET_UP = """
import contextlib, sys
device = sys.argv[1]
backend = getattr(torch, device, None)
def side_stream():
    stream = torch.cuda.Stream() if device == "cuda" else backend.side_stream()
    return stream, torch.cuda.stream(stream) if device == "cuda" else contextlib.nullcontext()
def capture():
    return torch.cuda.graph(torch.cuda.CUDAGraph()) if device == "cuda" else backend.capture()
"""
# Sample 77 has the label 9, where 0 to 3 are valid.
CLASSIFIER = """
labels = torch.arange(120) % 4
labels[77] = 9
data = TensorDataset(torch.rand(120, 3), labels)
net = nn.Linear(3, 4).to(device)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
def train(x, y):
    loss = F.cross_entropy(net(x), y)  # site
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""
LOOP = "for x, y in DataLoader(data, 4): train(x.to(device), y.to(device))\n"


@pytest.fixture(params=BOTH)
def device(request):
    return request.param


@pytest.fixture
def triage(device, tmp_path, request):
    """Gives a command's report on a job, and keeps that and the job's output."""

    def run(command, *parts):
        write_script(tmp_path, PRELUDE + SET_UP + "".join(map(textwrap.dedent, parts)))
        options = [*command.split(), "-o", "report.json", "--", "python", "train.py", device]
        done = cudatriage(*options, cwd=tmp_path, env=variables(device))
        kept = evidence_folder(tmp_path, "jobs") / request.node.name
        kept.with_suffix(".txt").write_text(done.stdout + done.stderr)
        shutil.copy(tmp_path / "report.json", kept.with_suffix(".json"))
        return {**json.loads((tmp_path / "report.json").read_text()), "output": done.stderr}

    return run


def is_at(frame, marker):
    return frame is not None and frame["code"].endswith(f"# {marker}")


@pytest.mark.parametrize("command", ["run", "watch"])
@pytest.mark.overlapping
def test_one_attempt_gives_the_sample_and_the_origin(triage, command):
    shifted = """
        labels += 1; labels[77] = 0
        for x, y in DataLoader(data, 4):
            y = y.to(device, non_blocking=True) - 1  # origin
            train(x.to(device, non_blocking=True), y)
    """
    report = triage(command, CLASSIFIER, shifted)
    found = report["pinpoint"]
    assert (found["value"], found["sample"], len(report["attempts"])) == (-1, 77, 1)
    assert is_at(found["site"], "site") and is_at(found["origin"], "origin")
    assert "Assertion `" not in report["output"]


@pytest.mark.parametrize("copies", [1, 4000], ids=["whole", "summary"])
@pytest.mark.overlapping
def test_the_copies_can_be_read_after_the_device_has_died(triage, copies):
    made_on_the_device = f"""
        labels[77] = 1
        for step, (x, y) in enumerate(DataLoader(data, 4)):
            x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
            y = y + (step == 20) * (y == 2) * 5
            train(x.repeat({copies}, 1), y.repeat({copies}))
        backend.synchronize()
    """
    report = triage("watch", CLASSIFIER, made_on_the_device)
    found = report["pinpoint"]
    assert "device-side assert triggered" in report["output"]
    assert (found["index"], found["value"], found["step"]) == ([2], 7, 20)
    assert is_at(found["site"], "site")


def test_threads_that_meet_the_first_check_together_are_unharmed(triage):
    """DataParallel's replicas do so."""
    source = """
        import concurrent.futures, threading
        table, ids = torch.eye(4).to(device), torch.tensor([1, 2]).to(device)
        together = threading.Barrier(4)
        def replica(_):
            together.wait()
            return sum(F.embedding(ids, table).sum().item() for _ in range(20))
        sums = concurrent.futures.ThreadPoolExecutor(4).map(replica, range(4))
        print(list(sums), file=sys.stderr)
    """
    report = triage("watch", source)
    assert "[40.0, 40.0, 40.0, 40.0]" in report["output"] and report["warnings"] == []


ABORTED = """
    import os, time
    labels[77] = 1
    {prepare}
    for step, (x, y) in enumerate(DataLoader(data, 4)):
        x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
        loss = F.cross_entropy(net(x), y + (step == 20) * (y == 2) * 5)  # site
        if step == 20:
            {abort}
            time.sleep(20)
        loss.backward(); optimizer.step()
"""
AT_ONCE = """try: backend.synchronize()
            finally: os.abort()"""
NCCL = """if device == "cuda":
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
        torch.distributed.all_reduce(net.bias.data)"""
COLLECTIVE = """if device == "cuda": work = torch.distributed.all_reduce(loss.data, async_op=True)
            else: backend.start_collective()"""


@pytest.mark.parametrize(
    ("prepare", "abort"), [("", AT_ONCE), (NCCL, COLLECTIVE)], ids=["at-once", "one-rank-nccl"]
)
def test_the_copies_of_an_aborted_process_are_read(triage, prepare, abort):
    report = triage("watch", CLASSIFIER, ABORTED.format(prepare=prepare, abort=abort))
    found = report["pinpoint"]
    assert (found["index"], found["value"], found["step"]) == ([2], 7, 20)
    assert is_at(found["site"], "site")
    if "Traceback" not in report["output"]:  # on a GPU, the job may hear before the watchdog does
        assert "samples 80, 81, 82, 83" in report["warnings"][0]


@pytest.mark.parametrize("bad", [76, 78, 79])
def test_each_place_in_an_accumulated_step_is_checked_before_its_kernel(triage, bad):
    """This is how Trainer loads: a whole step's batches first, each moved, and one more ahead."""
    source = f"""
        labels += 1; labels[77], labels[{bad}] = 1, 0
        batches = ((x.to(device), y.to(device)) for x, y in DataLoader(data, 1))
        group = [next(batches)]
        while len(group := group[-1:] + [each for _, each in zip(range(4), batches)]) > 1:
            for x, y in group[:4]:
                y = y - 1  # origin
                F.cross_entropy(net(x), y).backward()
            optimizer.step()
    """
    report = triage("watch", CLASSIFIER, source)
    assert report["pinpoint"]["sample"] == bad and is_at(report["pinpoint"]["origin"], "origin")
    assert "Assertion `" not in report["output"]


def test_so_is_one_under_trainer_itself(triage, device):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    source = """
        import transformers as T
        class Net(nn.Linear):
            def forward(self, x, labels):
                labels = labels - 1  # origin
                return {"loss": F.cross_entropy(super().forward(x), labels)}
        labels += 1; labels[77], labels[83] = 1, 0
        args = T.TrainingArguments(
            "out", report_to="none", per_device_train_batch_size=1, save_strategy="no",
            gradient_accumulation_steps=8, dataloader_pin_memory=False, optim="sgd",
            max_grad_norm=0, logging_nan_inf_filter=False,
        )
        if device == "sim":
            args.distributed_state.device = vars(args)["_setup_devices"] = torch.device(device)
        trainer = T.Trainer(Net(3, 4), args, train_dataset=[dict(x=x, labels=y) for x, y in data])
        assert trainer.model.weight.device.type == trainer.accelerator.device.type == device
        trainer.train()
    """
    report = triage("watch", CLASSIFIER, source)
    assert report["pinpoint"]["sample"] == 83 and is_at(report["pinpoint"]["origin"], "origin")
    assert "Assertion `" not in report["output"]


def test_a_batch_from_a_background_thread_is_checked_before_its_kernel(triage):
    source = """
        import queue, threading
        labels += 1; labels[77], labels[110] = 1, 0
        waiting = queue.Queue(12)
        load = lambda: [*map(waiting.put, DataLoader(data, 1)), waiting.put(None)]
        threading.Thread(target=load, daemon=True).start()
        for x, y in iter(waiting.get, None):
            y = y.to(device) - 1  # origin
            train(x.to(device), y)
    """
    report = triage("watch", CLASSIFIER, source)
    assert report["pinpoint"]["sample"] == 110 and is_at(report["pinpoint"]["origin"], "origin")
    assert "Assertion `" not in report["output"]


@pytest.mark.overlapping
def test_an_ordinary_step_under_watch_never_waits_for_the_device(triage):
    counting_waits = """
        import warnings
        labels[77], data.tensors[0][:] = 1, 0.5  # no batch is unlike the first
        for step, (x, y) in enumerate(DataLoader(data, 4)):
            if step == 10:
                recording = warnings.catch_warnings(record=True)
                caught, before = recording.__enter__(), getattr(backend, "synchronisations", 0)
                warnings.simplefilter("always")
                device == "cuda" and torch.cuda.set_sync_debug_mode("warn")
            train(x.to(device, non_blocking=True), y.to(device, non_blocking=True))
        def waits():
            warned = sum("called a synchronizing" in str(each.message) for each in caught)
            return warned + getattr(backend, "synchronisations", 0) - before
        ours = waits()
        net.bias[0].item()
        print("waits:", ours, waits() > ours, file=sys.stderr)
    """
    report = triage("watch", CLASSIFIER, counting_waits)
    assert "waits: 0 True" in report["output"] and report["warnings"] == []


@pytest.mark.overlapping
def test_a_scan_lists_every_bad_sample(triage):
    report = triage("scan", CLASSIFIER, "labels[101] = -2\n", LOOP)
    assert (report["audit"]["samples"], report["audit"]["complete"]) == ([77, 101], True)


def test_a_prefetcher_with_a_side_stream_is_no_origin(triage):
    prefetching = """
        for x, y in DataLoader(TensorDataset(data.tensors[0], labels[:, None].repeat(1, 2)), 4):
            stream, on_it = side_stream()
            with on_it:
                x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
            backend.synchronize()
            y.record_stream(stream)
            train(x, y[:, 1:].reshape(-1))
    """
    found = triage("run", CLASSIFIER, prefetching)["pinpoint"]
    assert (found["value"], found["sample"], found["origin"]) == (9, 77, None)


def test_a_dataset_that_lives_on_the_device_is_checked(triage):
    source = """
        class Rows(Dataset):
            table, ids = torch.eye(3).to(device), torch.tensor([[0], [2], [5], [1]]).to(device)
            def __len__(self): return 4
            def __getitem__(self, i):
                return self.table[self.ids[i]]  # site
        for rows in DataLoader(Rows(), 2): rows.sum().item()
    """
    report = triage("run", source)
    found = report["pinpoint"]
    assert (found["value"], found["sample"], len(report["attempts"])) == (5, 2, 1)
    assert found["batch"] == [2, 3]
    assert is_at(found["site"], "site") and "Assertion `" not in report["output"]


def test_keep_going_never_launches_a_bad_index_again(triage):
    source = """
        table = nn.Parameter(torch.zeros(4, 2, device=device))
        optimizer = torch.optim.SGD([table], 0.1)
        for ids in DataLoader([0, 9, 1, 2, 3, 1], 2):
            rows = table.index_select(0, ids.to(device))
            F.binary_cross_entropy(rows.sqrt().sigmoid(), torch.ones_like(rows)).backward()
            optimizer.step()
    """
    report = triage("run --keep-going", source)
    assert "device-side assert" not in report["output"] and report["audit"]["samples"] == [1]


def test_graph_capture_survives_the_trace(triage):
    source = """
        table, ids = torch.rand(4, device=device), torch.tensor([1, 2]).to(device)
        (table[ids] * 2).exp()
        with capture():
            (table[ids] * 2).exp()
    """
    report = triage("run --keep-going --no-blocking", source)
    assert report["attempts"][0]["outcome"] == "finished"


def test_graph_capture_survives_a_scan_which_says_what_it_missed(triage):
    source = """
        labels[77], table = 1, torch.rand(4, device=device)
        for step, (x, y) in enumerate(DataLoader(data, 4)):
            x, y = x.to(device), y.to(device)
            train(x, y)
            if step == 0:
                with capture():
                    (table * 2).exp()
    """
    report = triage("scan", CLASSIFIER, source)
    assert report["attempts"][0]["outcome"] == "finished"
    assert report["audit"]["left_out"] == ["the ops in the job's CUDA graph"]


NAN_GRADIENT = """
    from torch.utils.checkpoint import checkpoint
    scale = nn.Parameter(torch.ones(2, device=device))
    optimizer = {optimizer}
    def block(h):
        return (h * 0).sqrt()  # origin
    for x in DataLoader(torch.ones(8, 2), 2):
        h = x.to(device) * scale
        h = (h + 0.0) * 1.0 + 0.0
        h = {call}
        F.binary_cross_entropy(h.sigmoid(), torch.ones_like(h)).backward()
        optimizer.step()
"""
SGD = "torch.optim.SGD([scale], 0.1)"


@pytest.mark.parametrize(
    "call",
    [
        "checkpoint(block, h, use_reentrant=True, preserve_rng_state=False)",
        "__import__('concurrent.futures').futures.ThreadPoolExecutor().submit(block, h).result()",
    ],
    ids=["checkpoint", "thread"],
)
def test_a_gradient_has_its_forward_line_across_threads(triage, call):
    found = triage("run --trace always", NAN_GRADIENT.format(optimizer=SGD, call=call))["pinpoint"]
    assert is_at(found["origin"], "origin") and found["origin"]["backward"]


def test_a_capturable_optimizer_does_not_end_the_trace(triage):
    adam = "torch.optim.Adam([scale], foreach=True, capturable=True)"
    source = NAN_GRADIENT.format(optimizer=adam, call="block(h)")
    report = triage("run", source)
    assert is_at(report["pinpoint"]["origin"], "origin")
    assert not any("Tracing stopped" in note for note in report["notes"] + report["warnings"])


CONVOLUTION = """
    images = torch.rand(12, 1, 2, 2) / 2
    images[9] = {pixel}
    weight = torch.ones(1, 1, 1, 1, device=device)
    for x in DataLoader(images, 4):
        y = torch.cudnn_convolution(x.to(device), weight, [0, 0], [1, 1], [1, 1], 1, *[False] * 3)
        y = {change}  # origin
        F.binary_cross_entropy(y, torch.ones_like(y))
"""


def test_a_sample_is_followed_through_an_op_with_no_cpu_kernel(triage):
    found = triage("run", CONVOLUTION.format(pixel=2, change="(1 - y).sqrt()"))["pinpoint"]
    assert found["sample"] == 9 and is_at(found["origin"], "origin")


def test_an_op_that_cannot_be_run_again_is_no_origin(triage):
    found = triage("run", CONVOLUTION.format(pixel=2, change="y.clone()"))["pinpoint"]
    assert (found["value"], found["origin"]) == (2, None)


def test_a_nan_under_autocast_has_its_origin(triage):
    source = """
        net = nn.Linear(2, 3).to(device)
        nn.init.ones_(net.weight)
        for x in DataLoader(torch.tensor([[1.0, 1], [2, 2], [4e4, 4e4], [1, 1]]), 2):
            with torch.autocast(device, torch.float16):
                logits = net(x.to(device))  # origin
            torch.multinomial(logits.float().softmax(1), 1)
    """
    found = triage("run", source)["pinpoint"]
    assert found["value"] == "nan" and is_at(found["origin"], "origin")


@pytest.mark.overlapping
def test_a_capsule_replays_the_assertion(triage, device, tmp_path):
    capsule = triage("run", CLASSIFIER, LOOP)["pinpoint"]["capsule"]
    done = cudatriage("replay", "--format", "json", capsule, cwd=tmp_path, env=variables(device))
    (evidence_folder(tmp_path, "jobs") / "replay.json").write_text(done.stdout)
    assert json.loads(done.stdout)["pinpoint"]["value"] == 9
    assert ("t >= 0 && t < n_classes" if device == "cuda" else "out of bounds") in done.stdout


@pytest.mark.overlapping
def test_the_cpu_attempt_finds_the_same_sample(triage):
    report = triage(
        "run --device cpu", CLASSIFIER.replace("device", "'cuda'"), LOOP.replace("device", "'cuda'")
    )
    assert (report["attempts"][0]["kind"], report["pinpoint"]["sample"]) == ("cpu", 77)


@pytest.mark.parametrize("options", ["", "--keep-weights"])
def test_a_late_nan_is_dated_by_watch_and_traced_by_replay(triage, device, tmp_path, options):
    source = """
        rows = torch.tensor([[3.0, 0.0], [2.0, 1.0], [2.0, 2.0]])[torch.arange(240) % 2]
        rows[0, 1], rows[2, 1], rows[161] = 2.0, 0.0, 2.0
        net = nn.Linear(1, 1).to(device)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        for x in DataLoader(rows, 4):
            x = x.to(device, non_blocking=True)
            out = net(x[:, :1] - x[:, 1:]).sigmoid()
            loss = F.binary_cross_entropy(out, torch.ones_like(out))
            loss = loss + (net.weight * (x[:, 0] - x[:, 1])).abs().sqrt().mean()  # origin
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            loss.item()
    """
    report = triage(f"watch --run-dir watched {options}", source)
    assert "device-side assert triggered" in report["output"]
    assert report["pinpoint"]["bad_step"]["samples"] == [160, 161, 162, 163]
    cudatriage("replay", "-o", "replay.json", "watched", cwd=tmp_path, env=variables(device))
    found = json.loads((tmp_path / "replay.json").read_text())["pinpoint"]
    assert (found["sample"], found["replay"]["verdict"]) == (161, "data")
    assert is_at(found["origin"], "origin") and (not options or found["replay"]["is_exact"])


@pytest.mark.parametrize("label", [9, 3], ids=["unusual", "ordinary"])
def test_a_compiled_loss_is_explained(triage, label):
    source = f"""
        labels[77] = {label}
        shifts = torch.tensor([1, 0, 0, 0]).repeat(30); shifts[77] = 1
        @torch.compile(backend="inductor" if device == "cuda" else "eager")
        def loss_of(x, y, shift):
            y = y + shift  # origin
            return F.cross_entropy(net(x), y)  # compiled
        for batch in DataLoader(TensorDataset(*data.tensors, shifts), 4):
            loss_of(*(each.to(device, non_blocking=True) for each in batch)).backward()
            optimizer.step()
        backend.synchronize()
    """
    report = triage("watch", CLASSIFIER, source)
    found = report["pinpoint"]
    assert (found["value"], found["sample"]) == (label + 1, 77)
    assert is_at(found["site"], "compiled")
    assert found["arrived_bad"] if label == 9 else is_at(found["origin"], "origin")
