"""Finding the sample and the origin in as few attempts as will do."""

import json

import pytest
import torch

from cudatriage.probe.data.datasets import LoaderParts
from cudatriage.probe.history.batches import Batch, Field
from cudatriage.probe.history.trace_window import NewValueDetector
from cudatriage.probe.hooks.events import Epoch
from tests.probe.jobs import probe, trace
from tests.support import run_script


def alarms(tensors):
    detector = NewValueDetector()
    batches = (
        Batch(0, LoaderParts([], None), None, Epoch(), [Field((), each, copy=False)])
        for each in tensors
    )
    return [n for n, batch in enumerate(batches) if detector.look_at(batch)]


def test_a_marker_hides_no_new_label():
    rows = [[0, 18, 255]] * 5 + [[0, 19, 255], [-100, 3, 4], [-100, 19, 255], [-1, 3, 4]]
    assert alarms(map(torch.tensor, rows)) == [0, 5, 6, 8]


def test_a_counter_backs_off():
    assert len(alarms(torch.tensor([n]) for n in range(20_000))) < 40


def test_a_guard_gives_the_origin_too(tmp_path):
    source = """
        import json, cudatriage
        try:
            with cudatriage.guard():
                for y in DataLoader([0 if n == 90 else n % 3 + 1 for n in range(99)], 3):
                    F.one_hot(y - 1, 3)
        except cudatriage.DeviceAssertError as error:
            open(__file__ + ".json", "w").write(json.dumps(error.pinpoint))
    """
    probe(tmp_path, source)
    found = json.loads((tmp_path / "train.py.json").read_text())
    assert (found["sample"], found["origin"]["op"]) == (90, "sub")


# Sample 57 alone makes the square root's gradient infinite.
MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))
    def forward(self, x):
        distance = (x * self.scale).pow(2).sum(1).sqrt()  # origin
        return {"loss": F.binary_cross_entropy(distance.sigmoid(), torch.ones(len(x)))}
rows = torch.linspace(1, 2, 96 * 2).view(96, 2)[torch.arange(96) * 37 % 96]
rows[57] = 0
net = Net()
"""
PLAIN = """
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for n, x in enumerate(DataLoader(rows, 2)):
    net(x)["loss"].backward()
    if (n + 1) % {accumulate} == 0: optimizer.step(); optimizer.zero_grad()
"""
TRAINER = """
import transformers as T
args = T.TrainingArguments(
    __file__ + ".out", report_to="none", per_device_train_batch_size=2, use_cpu=True,
    gradient_accumulation_steps={accumulate}, save_strategy="no", max_grad_norm=0, seed=1,
)
T.Trainer(net, args, train_dataset=[dict(x=x) for x in rows]).train()
"""
LIGHTNING = """
import lightning as L
class Module(L.LightningModule):
    def training_step(self, x): return net(x)["loss"]
    def configure_optimizers(self): return torch.optim.SGD(net.parameters(), 0.01)
L.Trainer(
    accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False,
    accumulate_grad_batches={accumulate},
).fit(Module(), DataLoader(rows, 2))
"""


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize(
    "loop",
    [PLAIN, *(pytest.param(each, marks=pytest.mark.slow) for each in (TRAINER, LIGHTNING))],
    ids=["plain", "Trainer", "Lightning"],
)
def test_a_nan_gradient_is_traced_from_the_step_that_made_it(tmp_path, loop, accumulate):
    job = trace(tmp_path, MODEL + loop.format(accumulate=accumulate))
    found = job.pinpoint
    assert (found.origin.line, found.origin.backward) == (job.line("origin"), True)
    assert found.sample == 57


def test_a_nan_that_depends_on_dropout_recurs(tmp_path):
    source = MODEL.replace("(x * self", "(F.dropout(x, 0.1) * self").replace("rows[57] = 0", "")
    job = trace(tmp_path, source + PLAIN.format(accumulate=1).replace("rows", "rows.repeat(9, 1)"))
    assert job.pinpoint.origin.line == job.line("origin")


def test_a_job_that_rolls_back_its_own_nan_step_gets_each_batch_once(tmp_path):
    loop = """
optimizer = torch.optim.SGD(net.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=48)
seen = []
for x in DataLoader(rows, 2):
    before = net.scale.detach().clone()
    net(x)["loss"].backward()
    optimizer.step(); optimizer.zero_grad(); schedule.step()
    if not net.scale.isfinite().all():
        net.scale.data.copy_(before); optimizer.state.clear()
    seen.append(x)
assert torch.equal(torch.cat(seen), rows)
"""
    job = probe(tmp_path, MODEL + loop, supervised=True)
    assert job.all("change") == job.all("finding") == []


def test_a_nan_that_does_not_recur_still_reaches_its_crash(tmp_path):
    once = "    if n == 20: net.scale.grad *= torch.nan\n    if (n + 1)"
    loop = PLAIN.format(accumulate=1).replace("    if (n + 1)", once)
    job = probe(tmp_path, MODEL.replace("rows[57] = 0", "") + loop, supervised=True)
    assert (job.pinpoint.value, job.pinpoint.step, job.pinpoint.origin) == ("nan", 21, None)


def test_a_job_that_skips_its_own_nan_steps_is_left_alone(tmp_path):
    loop = PLAIN.format(accumulate=1).replace(
        "optimizer.step()", "net.scale.grad.isfinite().all() and optimizer.step()"
    )
    job = probe(tmp_path, MODEL + loop, supervised=True)
    assert job.all("change") == job.all("finding") == []


def test_a_late_shift_needs_one_attempt(tmp_path):
    source = """
        import torch
        for y in torch.utils.data.DataLoader([0 if n == 90 else n % 3 + 1 for n in range(99)], 3):
            torch.nn.functional.cross_entropy(torch.zeros(3, 3).cuda(), y.cuda() - 1)
    """
    _, report = run_script(tmp_path, source)
    assert (len(report["attempts"]), report["pinpoint"]["origin"]["op"]) == (1, "sub")


LATE_ZERO = """
    import itertools
    optimizers = [torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1) for _ in range(2)]
    batches = DataLoader([0 if n == 90 else n % 3 + 1 for n in range(99)], 3)
    def read_ahead():
        pairs = itertools.pairwise(batches)
        return (current for current, following in pairs)
    for y in {batches}:
        {before}
        F.one_hot(y - 1, 3)
        {after}
"""
STEP = "optimizers[0].step()"


@pytest.mark.parametrize(
    ("batches", "before", "after"),
    [
        ("batches", "pass", STEP),
        ("read_ahead()", "pass", STEP),
        ("batches", STEP, "pass"),
        ("batches", STEP, "optimizers[1].step()"),
    ],
    ids=["in turn", "read ahead", "in a metric", "before a second optimizer"],
)
def test_a_window_lasts_until_its_batch_has_been_used(tmp_path, batches, before, after):
    source = LATE_ZERO.format(batches=batches, before=before, after=after)
    found = probe(tmp_path, source).pinpoint
    assert (found.sample, found.origin.op) == (90, "sub")
