"""`fix` hands over only what held, and the job then trains on all that it should."""

import dataclasses
import json
import subprocess
import sys
import textwrap

import pytest

from cudatriage import triage
from cudatriage.diagnosis.fixes import trial_verdicts
from tests.probe.jobs import PRELUDE
from tests.support import cudatriage, run_alone, write_script

LOOP = """
seen = []
for x, y in DataLoader(data, 8):
    {step}
    loss = {loss}
    loss.backward()
    seen += y.flatten().tolist()
print("trained on", sorted(set(seen)), len(seen))
"""
ROWS = """
class Rows(Dataset):
    def __len__(self):
        return 80
    def __getitem__(self, i):
        return torch.ones(3), {}
data = Rows()
"""


def job(label, setup, step="pass", loss="F.cross_entropy(model(x), y)"):
    return ROWS.format(label) + textwrap.dedent(setup) + LOOP.format(step=step, loss=loss)


def fix(folder, source, *options, arguments=(), fresh=False):
    write_script(folder, PRELUDE + source)
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    command = ("--", sys.executable, "train.py", *arguments)
    done = cudatriage("fix", "-o", "report.json", *options, *command, cwd=folder, fresh=fresh)
    if "--apply" not in options:
        assert {path: path.read_bytes() for path in before} == before
    return done, json.loads((folder / "report.json").read_text(encoding="utf-8"))


def after(folder, result):
    """What the job prints once the fix is applied as it was handed over."""
    if result["patch"]:
        subprocess.run(["git", "apply"], input=result["patch"].encode(), cwd=folder, check=True)
    done = run_alone(folder / "train.py", *(result["command"] or [])[2:])
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


HEAD = "model = nn.Linear(3, 4)"
# The job, a line of the patch, and what it trains on afterwards.
MENDED = {
    "a constant": (
        job("i % 6", "KINDS = 4  # of leaf\nmodel = nn.Linear(3, KINDS)"),
        "+KINDS = 6  # of leaf",
        "[0, 1, 2, 3, 4, 5] 80",
    ),
    "a count from 1": (
        job("i % 4 + 1", "model = nn.Linear(3, len('abcd'))"),
        "(i % 4 + 1) - 1",
        "[0, 1, 2, 3] 80",
    ),
    "a needless shift": (job("i % 4", HEAD, "y = y * 1; y = y - 1"), "; pass", "[0, 1, 2, 3] 80"),
    "void": (
        job(
            "torch.tensor([i % 4, 255])",
            HEAD + "\ncriterion = nn.CrossEntropyLoss()",
            loss="criterion(model(x)[..., None].expand(-1, -1, 2), y)",
        ),
        "nn.CrossEntropyLoss(ignore_index=255)",
        "[0, 1, 2, 3, 255] 160",
    ),
    "ids with gaps": (
        job(
            "ids[i]",
            "ids = [10 * (n % 4) for n in range(80)]\ntable = nn.Embedding(len(set(ids)), 2)",
            loss="table(y).sum()",
        ),
        "nn.Embedding(int(max(ids)) + 1, 2)",
        "[0, 10, 20, 30] 80",
    ),
    "raw scores": (
        job(
            "i % 2",
            "model = nn.Linear(3, 1)\nnn.init.ones_(model.weight)",
            loss=("F.binary_cross_entropy(model(x)[:, 0], y.float())"),
        ),
        "F.binary_cross_entropy_with_logits(",
        "[0, 1] 80",
    ),
    "two faults": (
        job(
            "i % 6",
            "ROWS = 2\nKINDS = 4\ntable, model = nn.Embedding(ROWS, 3), nn.Linear(3, KINDS)",
            loss="F.cross_entropy(model(table(y)), y)",
        ),
        "+ROWS = 6\n+KINDS = 6",
        "[0, 1, 2, 3, 4, 5] 80",
    ),
}


@pytest.mark.parametrize("name", MENDED)
def test_a_fix_that_held_trains_on_every_sample(tmp_path, name):
    source, edit, trained = MENDED[name]
    done, report = fix(tmp_path, source, "-o", "fix.patch")
    assert (done.returncode, report["fix"]["outcome"]) == (0, "held"), report["fix"]
    assert edit in report["fix"]["patch"] == (tmp_path / "fix.patch").read_text()
    assert after(tmp_path, report["fix"]) == f"trained on {trained}"


OPTION = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--kinds", type=int, default=3)
model = nn.Linear(3, parser.parse_args().kinds)
"""


@pytest.mark.parametrize("arguments", [(), ("--kinds=4",)])
def test_an_option_is_set_in_the_command(tmp_path, arguments):
    _, report = fix(tmp_path, job("i % 6", OPTION), arguments=arguments)
    assert report["fix"]["patch"] is None
    assert "=".join(report["fix"]["command"][2:]) == "--kinds=6"
    assert report["fix"]["effects"][0].startswith("6 classes, with 13 to 14 samples each")


@pytest.mark.slow
def test_a_module_and_a_config_are_edited_only_for_the_trial_until_apply(tmp_path):
    (tmp_path / "job.yaml").write_bytes(b"# leaves\r\nkinds: 4   # so far\r\n")
    write_script(tmp_path, "ROWS = 2", "sizes.py")
    setup = """
    import sizes, yaml
    open("results.txt", "w").write("spoiled")
    list(DataLoader(data, 40, num_workers=1))
    table = nn.Embedding(sizes.ROWS, 3)
    model = nn.Linear(3, yaml.safe_load(open("job.yaml"))["kinds"])
    """
    (tmp_path / "results.txt").write_text("precious")
    source = job("i % 6", setup, loss="F.cross_entropy(model(table(y)), y)")
    done, report = fix(tmp_path, source, "--apply", fresh=True)
    assert (done.returncode, report["fix"]["applied"]) == (0, True), report["fix"]
    assert (tmp_path / "job.yaml").read_bytes() == b"# leaves\r\nkinds: 6   # so far\r\n"
    assert (tmp_path / "sizes.py").read_text() == "ROWS = 6"
    assert (tmp_path / "results.txt").read_text() == "precious"


NOT_HANDED_OVER = {
    "a damaged record": (job("77 if i == 21 else i % 4", HEAD), "declined", "sample 21"),
    "one sample of a further class": (
        job("4 if i == 9 else i % 4", HEAD),
        "declined",
        "real class",
    ),
    "a shift that validation would keep": (
        job("i % 4", HEAD, "y = y - 1")
        + "for x, t in DataLoader(TensorDataset(torch.ones(3, 3), torch.arange(1, 4)), 3):\n"
        "    F.cross_entropy(model(x), t - 1)\n",
        "failed",
        "would still shift",
    ),
    "one stray id": (
        job("5000 if i == 9 else i % 7", "table = nn.Embedding(9, 2)", loss="table(y).sum()"),
        "declined",
        "sample 9",
    ),
    "a value that follows the limit": (
        job("i % (KINDS + 1)", "KINDS = 4\nmodel = nn.Linear(3, KINDS)"),
        "failed",
        "moved with the limit",
    ),
    "a checkpoint that no longer fits": (
        job("i % 6", HEAD + "\nmodel.load_state_dict(nn.Linear(3, 2 + 2).state_dict())"),
        "failed",
        "did not finish",
    ),
}


@pytest.mark.parametrize("name", NOT_HANDED_OVER)
def test_nothing_else_is_handed_over_or_applied(tmp_path, name):
    source, outcome, words = NOT_HANDED_OVER[name]
    done, report = fix(tmp_path, source, "--apply")
    assert (done.returncode, report["fix"]["outcome"]) == (1, outcome)
    assert report["fix"]["patch"] is None and report["fix"]["command"] is None
    assert words in json.dumps([report["fix"], report["next_step"]])
    assert (tmp_path / "train.py").read_text() == PRELUDE + source


SLOW_ROWS = """
import time
KINDS = 4
class Rows(Dataset):
    def __len__(self):
        return 600
    def __getitem__(self, i):
        time.sleep(0.005)
        return torch.ones(3), {}
data, model = Rows(), nn.Linear(3, KINDS)
"""


@pytest.mark.slow
def test_a_census_that_ran_out_of_time_is_completed_before_the_comparison(tmp_path):
    label = "i % 6 if KINDS == 4 or i % 6 != 2 else 0"  # under the change, two classes merge
    loop = LOOP.format(step="pass", loss="F.cross_entropy(model(x), y)")
    _, report = fix(tmp_path, SLOW_ROWS.format(label) + loop)
    assert report["pinpoint"]["census"]["read"] < 600
    assert report["fix"]["outcome"] == "failed"
    assert "other values than the change alone explains" in report["fix"]["changes"][0]["why"]


def test_only_a_comparison_shows_that_no_sample_is_dropped(tmp_path):
    _, report = fix(tmp_path, MENDED["a constant"][0])
    assert report["fix"]["effects"][0].endswith("; no sample is dropped.")
    (trial,) = tmp_path.glob(".cudatriage/*/trial-scan-*/report.json")
    crash, scan = (triage(path) for path in (tmp_path / "report.json", trial))
    uncounted = dataclasses.replace(crash.pinpoint, census=None)
    change = crash.fix.changes[0].change
    assert trial_verdicts.effect(change, uncounted, scan).endswith("for a limit of 6.")
    shift = dataclasses.replace(change, kind="add-shift")
    assert trial_verdicts.judge_scan(shift, uncounted, scan).result == "rejected"


def test_a_fix_holds_for_tensors_that_are_sliced_by_hand(tmp_path):
    source = """
KINDS = 4
X, Y, model = torch.ones(80, 3), torch.arange(80) % 6, nn.Linear(3, KINDS)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(8):
    rows = torch.randint(80, (8,))
    F.cross_entropy(model(X[rows]), Y[rows]).backward()
    optimizer.step()
"""
    _, report = fix(tmp_path, source)
    assert "+KINDS = 6" in report["fix"]["patch"]
    assert report["fix"]["effects"][0].startswith("6 classes, with 13 to 14 samples each")


def test_a_job_that_does_not_crash_needs_no_fix(tmp_path):
    done, report = fix(tmp_path, job("i % 4", HEAD))
    assert (done.returncode, report["fix"]) == (0, None)


def test_run_offers_fix_only_for_a_change_that_it_can_write(tmp_path):
    for source, is_offered in (
        (job("i % 6", HEAD), True),
        (NOT_HANDED_OVER["a damaged record"][0], False),
    ):
        write_script(tmp_path, PRELUDE + source)
        done = cudatriage("run", "--", sys.executable, "train.py", cwd=tmp_path)
        assert ("cudatriage fix -- " in done.stderr) == is_offered


SPOILED = {
    "classes that no label reaches": (job("i % 4", "model = nn.Linear(3, 221)"), "217 of the 221"),
    "an index that wraps": (
        job("i % 4 - 1", HEAD, loss="model(x)[torch.arange(8), y].sum()"),
        "silently means 3",
    ),
    "a real class that is also the reserved one": (
        job(
            "i % 4",
            HEAD,
            "scores = model(x); scores[:, y]; wanted = torch.full((8,), 3); wanted[:2] = y[:2]",
            "F.cross_entropy(scores, wanted)",
        ),
        "trained as one",
    ),
    "splits that are numbered differently": (
        job(
            "i % 3",
            HEAD,
        )
        + "for x, y in DataLoader(TensorDataset(torch.ones(8, 3), torch.arange(8) % 4), 8):\n"
        "    F.cross_entropy(model(x), y)\n",
        "numbers its own values",
    ),
    "nothing": (job("i % 3", HEAD), None),
}


@pytest.mark.parametrize("name", SPOILED)
def test_a_scan_warns_of_a_fix_that_only_ended_the_crash(tmp_path, name):
    source, words = SPOILED[name]
    write_script(tmp_path, PRELUDE + source)
    done = cudatriage("scan", "-o", "report.json", "--", sys.executable, "train.py", cwd=tmp_path)
    warnings = json.loads((tmp_path / "report.json").read_text())["warnings"]
    assert done.returncode == 0
    assert [words in each for each in warnings] == ([True] if words else []), warnings


def test_a_host_error_that_the_job_exits_for_gets_its_census(tmp_path):
    source = ROWS.format("i % 6") + textwrap.dedent("""
        import sys
        try:
            for x, y in DataLoader(data, 8):
                F.cross_entropy(torch.zeros(8, 4), y)
        except Exception:
            sys.exit(1)
    """)
    write_script(tmp_path, PRELUDE + source)
    done = cudatriage("run", "--", sys.executable, "train.py", cwd=tmp_path)
    assert done.returncode == 1 and "all 80 samples read" in done.stderr


@pytest.mark.slow
def test_a_fix_holds_where_a_lightning_callback_needs_validation(tmp_path):
    source = ROWS.format("i % 6") + textwrap.dedent("""
        import lightning as L
        class Model(L.LightningModule):
            def __init__(self, kinds):
                super().__init__()
                self.save_hyperparameters()
                self.head = nn.Linear(3, self.hparams.kinds)
            def training_step(self, batch, _):
                return F.cross_entropy(self.head(batch[0]), batch[1])
            def validation_step(self, batch, _):
                self.log("loss", self.training_step(batch, _))
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        stop = L.pytorch.callbacks.EarlyStopping("loss")
        trainer = L.Trainer(min_epochs=1, max_epochs=2, logger=False, callbacks=[stop])
        trainer.fit(Model(kinds=4), DataLoader(data, 4), DataLoader(data, 8))
    """)
    assert "Model(kinds=6)" in fix(tmp_path, source)[1]["fix"]["patch"]


def test_padding_that_looks_like_one_more_class_is_ignored(tmp_path):
    source = """
rows = [(torch.arange(2 + n % 3) + 3, torch.arange(2 + n % 3)) for n in range(80)]
def collate(batch):
    words = nn.utils.rnn.pad_sequence([row[0] for row in batch], True)
    tags = nn.utils.rnn.pad_sequence([row[1] for row in batch], True, 4)
    return words, tags
model = nn.Embedding(9, 4)
for x, y in DataLoader(rows, 8, collate_fn=collate):
    F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
"""
    report = fix(tmp_path, source)[1]
    assert report["fix"]["outcome"] == "held" and "ignore_index=4" in report["fix"]["patch"]
    assert "is padded with 4" in report["events"][0]["causes"][0]["summary"]


def test_two_columns_of_one_field_are_not_taken_for_two_splits(tmp_path):
    source = job(
        "torch.tensor([i % 4, i % 8])",
        "first, second = nn.Embedding(8, 2), nn.Embedding(7, 2)",
        loss="(first(y[:, 0]) * second(y[:, 1])).sum()",
    )
    result = fix(tmp_path, source)[1]["fix"]
    assert (
        result["outcome"] == "held" and "nn.Embedding(8, 2), nn.Embedding(8, 2)" in result["patch"]
    )


TWO_LAYERS = "model = nn.ModuleDict(dict(body=nn.Linear(3, 4), head=nn.Linear(4, 10)))"
ONLY_HIDDEN = {
    "meant for `head`": job("i % 9", TWO_LAYERS, loss="F.cross_entropy(model.body(x), y)"),
    "meant for `users`": job(
        "i % 10",
        "users, items = nn.Embedding(10, 2), nn.Embedding(4, 2)",
        loss="items(y).sum()",
    ),
    "Renumber the labels as 0 to 3": job("i % 4 * 85", HEAD),
    "and not an index or an id": job("i", HEAD),
    "keep them as floats": job("i / 3 + 18.1", HEAD, loss="F.cross_entropy(model(x), y.long())"),
    "add it to the mapping": job(
        "NAMES.get(i % 5, -1)", HEAD + "\nNAMES = dict(enumerate(range(4)))"
    ),
    "If masks overlap there": job(
        "torch.tensor([[1, 1, 0]]) + torch.tensor([[0, 3, 3]])",
        HEAD,
        loss="F.cross_entropy(model(x)[..., None, None].expand(-1, -1, 1, 3), y)",
    ),
    "If a row marks several classes": job(
        "(torch.arange(4) <= i % 4).long()", HEAD, loss="F.cross_entropy(model(x), y.sum(1))"
    ),
    "give the table 5 rows at train.py:": job(
        "i % 4", "model = nn.Embedding(4, 2)", loss="model(torch.full_like(y, 4)).sum()"
    ),
    "Look for int8": job("torch.tensor(i * 2).to(torch.int8).long()", "model = nn.Linear(3, 160)"),
    "Subtract 2015 from the labels": job("2015 + i % 4", HEAD).replace(
        "data = Rows()", "data = list(map(Rows().__getitem__, range(80)))"
    ),
}


@pytest.mark.parametrize("advice", ONLY_HIDDEN)
def test_no_change_is_vouched_for_that_would_only_hide_the_fault(tmp_path, advice):
    report = fix(tmp_path, ONLY_HIDDEN[advice])[1]
    assert (report["fix"]["outcome"], report["fix"]["patch"]) == ("declined", None)
    assert advice in report["next_step"]["text"]


@pytest.mark.parametrize(
    ("prediction", "advice"),
    [
        ("out.relu()", "Replace that Relu with a sigmoid"),
        ("F.logsigmoid(out)", "Replace that LogSigmoid with a sigmoid"),
        ("out.sigmoid() + (out * 2).sigmoid()", "Do that step before the sigmoid"),
    ],
)
def test_no_sigmoid_is_put_on_top_of_another_activation(tmp_path, prediction, advice):
    setup = "model = nn.Linear(3, 1)\nnn.init.ones_(model.weight)"
    loss = f"F.binary_cross_entropy({prediction}, y.float())"
    report = fix(tmp_path, job("i % 2", setup, "out = model(x)[:, 0]", loss))[1]
    assert report["fix"]["outcome"] == "declined" and advice in report["next_step"]["text"]


def test_the_padding_of_a_collate_function_that_needs_pairs_is_traced_to_its_line(tmp_path):
    source = """
def collate(rows):
    first, second, *rest = rows
    return nn.utils.rnn.pad_sequence([first, second, *rest], True, 4)  # pads
for y in DataLoader([torch.arange(2 + n % 3) for n in range(80)], 8, collate_fn=collate):
    F.cross_entropy(torch.zeros(y.numel(), 4), y.flatten())
"""
    assert fix(tmp_path, source)[1]["pinpoint"]["origin"]["code"].endswith("# pads")
