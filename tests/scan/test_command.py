"""`cudatriage scan` as users meet it: loaders of each kind, its report, and their files."""

import csv
import json
import signal
import subprocess
import sys
import textwrap

import pytest

from cudatriage import triage
from tests.probe.jobs import PRELUDE
from tests.rerun.jobs import LOOPBACK, LOSS_ASSERT, running, wait_until
from tests.scan.jobs import listed, scan
from tests.simulator import SIMULATOR
from tests.support import TOOL, cudatriage, run_script, write_script

FILES = """
    import os
    class Files(Dataset):
        def __init__(self, name, size):
            self.names = [f"={name}{n}.txt" for n in range(size)]
            for n, file in enumerate(self.names):
                if not os.path.exists(file):
                    open(file, "w").write({7: "oops", 31: "9"}.get(n, str(n % 5)))
        def __len__(self): return len(self.names)
        def __getitem__(self, i): return int(open(self.names[i]).read())
    net = nn.Linear(1, 5).cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    loss = lambda y: F.cross_entropy(net(torch.ones(len(y), 1).cuda()), y.cuda())
    train_loader = DataLoader(Files("a", 64), 4, shuffle=True, num_workers=2)
    for epoch in range(2):
        for y in train_loader:
            loss(y).backward(); optimizer.step()
        torch.save(net.state_dict(), "model.pt")
    val_loader = DataLoader(Files("b", 6), 4)
    with torch.inference_mode():
        for y in val_loader: loss(y)
"""


def test_a_scan_lists_sources_and_errors_and_leaves_the_files_alone(tmp_path):
    (tmp_path / "model.pt").write_text("precious")
    done, report = scan(tmp_path, FILES, "-o", "bad.csv", "-o", "page.html")
    assert (done.returncode, listed(report)) == (1, [[7, 31], []])
    loaders = report["audit"]["loaders"]
    assert [(each["name"], each["checked"]) for each in loaders] == [
        ("train_loader", 64),
        ("val_loader", 6),
    ]
    assert report["next_step"]["text"].startswith("Correct or drop line 1 of =a31.txt")
    assert (tmp_path / "model.pt").read_text() == "precious"
    with open(tmp_path / "bad.csv", encoding="utf-8-sig", newline="") as table:
        unreadable, bad = csv.DictReader(table)
    assert (bad["sample"], bad["value"], bad["file"]) == ("31", "9", "'=a31.txt")
    assert unreadable["error"].startswith("ValueError: invalid literal")
    assert "64 of 64 read, 2 bad" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert cudatriage("report.json", "--format", "json", cwd=tmp_path).returncode == 1


def test_a_job_with_no_loader_is_not_called_clean(tmp_path):
    done, report = scan(tmp_path, "nn.Linear(2, 2)(torch.ones(2))")
    assert done.returncode == 125 and report["verdict"].startswith("Nothing could be checked")


def test_a_clean_scan_names_the_field_that_it_did_not_check(tmp_path):
    source = """
        for y, weight in DataLoader([(n % 3, n) for n in range(40)], 4): F.one_hot(y.to("sim"), 3)
    """
    done, report = scan(tmp_path, source, env=SIMULATOR)
    assert done.returncode == 0, done.stderr
    assert report["audit"]["loaders"][0]["unchecked_fields"] == ["batch[1]"]


def test_an_endless_stream_stops_at_max_batches(tmp_path):
    source = """
        import itertools
        class Endless(torch.utils.data.IterableDataset):
            def __iter__(self): return (7 if n % 50 == 33 else n % 3 for n in itertools.count())
        for y in DataLoader(Endless(), 4): F.one_hot(y, 3)
    """
    _, report = scan(tmp_path, source, "--max-batches", "25")
    assert listed(report) == [[33, 83]] and not report["audit"]["complete"]
    assert "after 25 batches" in report["audit"]["left_out"][0]


def test_an_endless_job_is_stopped_and_its_token_files_are_scanned(tmp_path):
    source = """
        import numpy as np
        rng = np.random.default_rng(0)
        for name, at in ("train.bin", 70000), ("val.bin", 5):
            tokens = rng.integers(90, size=80000).astype("uint16")
            tokens[at] = 95
            tokens.tofile(name)
        train, val = (np.memmap(name, "uint16", "r") for name in ("train.bin", "val.bin"))
        wte = nn.Embedding(90, 2)
        optimizer = torch.optim.SGD(wte.parameters(), 0.1)
        while True:
            wte(torch.tensor(train[100:132].astype("int64"))).sum().backward(); optimizer.step()
    """
    _, report = scan(tmp_path, source, "--max-idle", "1")
    assert listed(report) == [[70000], [5]]
    assert "had not used this yet" in report["audit"]["loaders"][1]["limits"][0]
    assert report["events"][0]["causes"][0]["id"] == "vocab-mismatch"


@pytest.mark.slow
def test_ranks_share_the_work_and_give_one_report(tmp_path):
    source = """
        import os
        torch.distributed.init_process_group("nccl")
        class Rows(Dataset):
            def __len__(self): return 403
            def __getitem__(self, i):
                with open(os.environ["READS"], "a") as out: out.write(".")
                return 9 if i in (2, 5, 402) else i % 3
        rows, net = Rows(), nn.parallel.DistributedDataParallel(nn.Linear(1, 3).cuda())
        sampler = torch.utils.data.DistributedSampler(rows, drop_last=True)
        for y in DataLoader(rows, 4, sampler=sampler):
            F.cross_entropy(net(torch.ones(len(y), 1).cuda()), y.cuda()).backward()
        print("reads", os.path.getsize(os.environ["READS"]))
    """
    launcher = (
        "torchrun",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    )
    done, report = scan(tmp_path, source, launcher=launcher, env={**LOOPBACK, "READS": "reads"})
    assert (listed(report), report["audit"]["loaders"][0]["checked"]) == ([[2, 5, 402]], 403)
    assert int(done.stdout.split("reads")[-1].split()[0]) < 2 * 403


SLOW = """
class Slow(Dataset):
    def __len__(self): return 10**6
    def __getitem__(self, i):
        if i == 400: open("halfway", "w").close(); __import__("time").sleep(60)
        return 9 if i == 50 else 0
for y in DataLoader(Slow(), 4): F.one_hot(y, 3)
"""


def test_ctrl_c_keeps_the_result_so_far(tmp_path):
    write_script(tmp_path, PRELUDE + SLOW)
    line = [*TOOL, "scan", "-o", "report.json", "--", sys.executable, "train.py"]
    with running(line, cwd=tmp_path, preexec_fn=_default_interrupt) as process:
        wait_until((tmp_path / "halfway").exists)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert listed(report) == [[50]] and 370 < report["audit"]["loaders"][0]["checked"] <= 400
    assert not report["audit"]["complete"]


@pytest.mark.slow
def test_a_scan_that_is_killed_leaves_its_bad_samples_in_the_report(tmp_path):
    # The pause makes the scan record its progress before the long wait.
    source = SLOW.replace(
        "        return 9", "        if i == 300: time.sleep(3)\n        return 9"
    )
    write_script(tmp_path, f"{PRELUDE}\nimport time{source}")
    line = [*TOOL, "scan", "--run-dir", "scanned", "--", sys.executable, "train.py"]
    with running(line, cwd=tmp_path) as process:
        wait_until((tmp_path / "halfway").exists)
        process.kill()
        wait_until((tmp_path / "scanned/report.json").exists)
    report = json.loads((tmp_path / "scanned/report.json").read_text())
    assert (report["source"], listed(report)) == ("scan", [[50]])
    assert not report["audit"]["complete"]


LAST_IS_BAD = "for y in DataLoader([1] * 99 + [7], 2): F.one_hot(y, 3)"


def test_a_scans_report_is_rebuilt_from_its_records(tmp_path):
    _, saved = scan(tmp_path, LAST_IS_BAD, "--run-dir", "scanned")
    (tmp_path / "scanned/report.json").unlink()
    rebuilt = json.loads(triage(tmp_path / "scanned").to_json())
    assert listed(rebuilt) == [[99]] and rebuilt["verdict"] == saved["verdict"]
    assert rebuilt["attempts"][0]["detail"] == "The job finished."


def test_a_scan_of_part_of_the_data_does_not_blame_the_model(tmp_path):
    done, report = scan(tmp_path, LAST_IS_BAD, "--max-batches", "5")
    assert report["verdict"].startswith("The scan left out all of loader 1 after 5 batches")
    assert done.returncode == 3 and "model" not in report["next_step"]["text"]


def _default_interrupt():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


TRAINER = """
    import transformers as T
    def rows(size, bad):
        return [
            dict(input_ids=[5] * (20 if n == bad + 1 else 3 + n % 5),
                 labels=7 if n == bad else n % 2)
            for n in range(size)
        ]
    def collate(rows):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(r["input_ids"]) for r in rows], True)
        return dict(input_ids=ids, labels=torch.tensor([r["labels"] for r in rows]))
    config = T.DistilBertConfig(
        vocab_size=9, max_position_embeddings=16, dim=8, n_layers=1, n_heads=1, hidden_dim=8
    )
    args = T.TrainingArguments(
        "out", report_to="none", per_device_train_batch_size=3, use_cpu=True, {more}
    )
    model = T.DistilBertForSequenceClassification(config)
    T.Trainer(model, args, collate, rows(200, {bad}), rows(30, 11)).train()
"""
LIGHTNING = """
    import lightning as L
    class Net(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(1, 3)
        def training_step(self, y): return F.cross_entropy(self.head(torch.ones(len(y), 1)), y)
        def validation_step(self, y): return self.training_step(y)
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
    loader = lambda bad: DataLoader([5 if n == bad else n % 3 for n in range(60)], 4)
    saver = L.pytorch.callbacks.ModelCheckpoint("saved", every_n_train_steps=5)
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[saver])
    trainer.fit(Net(), loader(50), loader(41))
"""


@pytest.mark.slow
def test_trainer_with_accumulation_and_an_evaluation_that_is_far_off(tmp_path):
    more = "gradient_accumulation_steps=8, max_steps=10**6, eval_strategy='steps', eval_steps=10**5"
    _, report = scan(tmp_path, TRAINER.format(more=more, bad=150), "--max-idle", "3")
    assert listed(report) == [[150, 151], [11, 12]]


@pytest.mark.slow
def test_lightning(tmp_path):
    _, report = scan(tmp_path, LIGHTNING)
    found = {each["name"]: each["samples"] for each in report["audit"]["loaders"]}
    assert found == {"Lightning's training loader": [50], "Lightning's validation loader": [41]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [TRAINER.format(more="save_steps=4, seed=1", bad=199), LIGHTNING], ids=["T", "L"]
)
def test_resume_starts_from_the_newest_checkpoint(tmp_path, source):
    source = PRELUDE + textwrap.dedent(source)
    subprocess.run([sys.executable, write_script(tmp_path, source)], cwd=tmp_path, check=False)
    _, report = run_script(tmp_path, source, "--resume", "--trace", "never")
    found = report["pinpoint"]
    assert "resumed from" in " ".join(report["attempts"][0]["changes"])
    assert found["step"] < found["global_step"]


def test_resume_points_to_a_plain_jobs_own_option(tmp_path):
    source = "import argparse, torch\nargparse.ArgumentParser().add_argument('--resume-from')"
    assert "`--resume-from`" in run_script(tmp_path, source, "--resume")[1]["warnings"][0]


CLEAN = "for y in DataLoader([1] * 9, 2): F.one_hot(y, 3)"


def test_a_clean_scan_points_to_the_jobs_own_resume_option(tmp_path):
    source = f"import argparse\nargparse.ArgumentParser().add_argument('--resume-from')\n{CLEAN}"
    step = scan(tmp_path, source)[1]["next_step"]
    assert "`--resume-from`" in step["text"]
    assert step["command"].startswith("cudatriage run -- ")


def test_a_clean_scan_says_which_jobs_resume_works_for(tmp_path):
    step = scan(tmp_path, CLEAN)[1]["next_step"]
    assert "a Hugging Face Trainer or Lightning job" in step["text"]
    assert step["command"].startswith("cudatriage run --resume -- ")


LATE = (
    "Saving model checkpoint to out/checkpoint-40000\n 82%|####  | 41000/50000 [9:00:01<1:58:00]\n"
)


def test_a_late_crash_in_the_data_is_sent_to_scan():
    step = triage(LATE + LOSS_ASSERT).next_step
    assert step.command.startswith("cudatriage scan -- ")
    assert "at step 41,000, after at least 9.0 hours" in step.text
    assert "out/checkpoint-40000" in step.text
    assert "for a Hugging Face Trainer or Lightning job" in step.text


def test_an_early_crash_is_sent_to_run():
    early = LATE.replace("9:00:01", "00:41")
    assert triage(early + LOSS_ASSERT).next_step.command.startswith("cudatriage run -- ")


@pytest.mark.slow
def test_a_model_that_needs_dynamo_is_scanned(tmp_path):
    source = """
        import torch
        from torch.nn.attention.flex_attention import flex_attention
        table = torch.nn.Embedding(5, 16).requires_grad_(False)
        for ids in torch.utils.data.DataLoader([[0, 1]] * 30 + [[2, 5]], 2):
            rows = table(torch.stack(ids, 1))[:, None]
            flex_attention(rows, rows, rows)
    """
    write_script(tmp_path, source)
    done = cudatriage("scan", "-o", "out.json", "--", "python", "train.py", cwd=tmp_path)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["audit"]["samples"], report["warnings"]) == ([30], []), done.stderr


def test_a_checkpoint_saved_from_a_device_prints_no_weights(tmp_path):
    source = """
        def printed(self): raise SystemExit("a weight was printed")
        nn.Parameter.__repr__ = printed
        table = nn.Embedding(4, 2).to("sim")
        optimizer = torch.optim.Adam(table.parameters())
        def save(optimizer):
            torch.save(optimizer.state_dict(), "state.pt")
            torch.zeros(2)  # as large as a batch
        for loader in DataLoader([1] * 20, 2), DataLoader([1] * 19 + [4], 2):
            for ids in loader:
                table(ids.to("sim")).sum().backward()
                optimizer.step()
                save(optimizer)
    """
    assert listed(scan(tmp_path, source, env=SIMULATOR)[1]) == [[], [19]]


def test_a_sample_of_a_random_split_is_listed_by_its_place_in_the_whole(tmp_path):
    source = """
        labels = torch.arange(60) % 3
        labels[41] = 3
        shuffled, _ = torch.utils.data.random_split(TensorDataset(labels), [60, 0])
        for (y,) in DataLoader(shuffled, 4):
            F.one_hot(y.cuda(), 3)
    """
    scan(tmp_path, source, "-o", "bad.csv")
    with open(tmp_path / "bad.csv", encoding="utf-8-sig") as table:
        assert [row["row"] for row in csv.DictReader(table)] == ["TensorDataset[41]"]
