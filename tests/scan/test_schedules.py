"""A scan gives no all-clear where a number that follows the step decides what a check gets."""

import textwrap

import pytest

from tests.scan.jobs import listed
from tests.scan.test_coverage import scanned

LOOP = """
import math, _cudatriage_probe.sessions.scan_session as session
session.LATE_CODE_SECONDS = {seconds}
table, heads = nn.Embedding(3, 2), nn.ModuleList([nn.Linear(2, 3), nn.Linear(2, 2)])
def shifted(y, amount): step(y + amount)
class Relabel:
    stage = 0
    def tick(self, step): self.stage = step // 8
    def train_on(self, y):
        y = y.clone(); y[y == 0] = self.stage; step(y)
relabel = Relabel()
class Rows(TensorDataset):
    shift = 0
    def __getitem__(self, i): return dict(y=self.tensors[0][i] + self.shift, fine=7 * (i == 110))
rows = Rows(labels(120))
plan = ["y"] * 20 + ["fine"] * 10
for n, (batch, key) in enumerate(zip(DataLoader(rows, 4), plan)):
    y = batch["y"].cuda(); scores = net(torch.ones(4, 2))
"""
# Each with the value that a step near the end then fails on.
SCHEDULES = {
    "step(y + n // 25)": 3,
    "shifted(y, n // 25)": 3,
    "relabel.tick(n); relabel.train_on(y)": 3,
    "step(y); table(torch.tensor(n // 8).cuda())": 3,
    "step(y); table(torch.randint(1 + n // 8, (99,)).cuda())": 3,
    "F.cross_entropy(heads[n // 25](torch.ones(4, 2)), y)": 2,
    "kept = round(3 - n / 50); F.cross_entropy(scores[:, :kept], y)": 2,
    "F.binary_cross_entropy(scores[:, 0].sigmoid(), (y > 0) * (1.0 + n // 25))": 2,
    "step(y); torch.zeros(28).cuda().index_fill_(0, torch.arange(2).cuda() + n, 1)": 28,
    "rows.shift = n // 25; step(y)": 3,
    "step(y)\nif n == 25: rows.shift = 1": 3,
    "if n == 25: net = nn.Linear(2, 2)\nstep(y)": 2,
    "step(batch[key])": 7,
    "name = ['y', 'fine'][n >= 20]; step(batch[name])": 7,
    "step(batch['fine'] if key != 'y' else y)": 7,
}


def job(body, seconds):
    return LOOP.format(seconds=seconds) + textwrap.indent(body, "    ")


@pytest.mark.slow
@pytest.mark.parametrize("body", SCHEDULES)
def test_the_steps_go_on_to_the_value_that_fails(tmp_path, body):
    status, report = scanned(tmp_path, job(body, 600))
    assert (status, report["pinpoint"]["value"]) == (1, SCHEDULES[body])


def test_a_schedule_that_outlasts_the_steps_is_left_out(tmp_path):
    status, report = scanned(tmp_path, job("step(y + n // 25)", 0))
    assert (status, listed(report)) == (3, [[]])
    assert report["audit"]["left_out"] == [
        "the data that train.py:39 uses, which only later steps reach"
    ]


def test_a_factor_from_anywhere_is_seen_to_change_by_less_than_rounding(tmp_path):
    source = """
        import itertools
        factors = itertools.count(0.99, 1e-4)
        for y in DataLoader(labels(4000).float() / 2, 4):
            F.binary_cross_entropy(net(torch.ones(4, 2))[:, 0].sigmoid(), y * next(factors))
    """
    status, report = scanned(tmp_path, source)
    assert status == 3 and "binary_cross_entropy, which cannot be replayed" in report["verdict"]


def test_schedules_that_reach_no_check_keep_nothing_waiting(tmp_path):
    body = """
weight, twins = min(1.0, n / 300), [table, table]
noisy = net(torch.ones(4, 2) + weight * torch.randn(4, 2))
loss = F.cross_entropy(noisy, y.view(-1)) + weight * scores.mean() * math.cos(n)
totals = torch.tensor([n, loss.item()]), (noisy.argmax(1) == y).sum() / (n + 1)
for at in range(2): twins[n % 2](y // 2 + at)
"""
    status, report = scanned(tmp_path, job(body, 0))
    assert (status, report["audit"]["left_out"]) == (0, [])


@pytest.mark.parametrize(
    ("keeping", "status"),
    [("count += 1", 3), ("count = count + 1", 3), ("count = count if n else count + 1", 0)],
)
def test_an_index_from_a_tensor_that_each_step_rewrites_is_left_out(tmp_path, keeping, status):
    source = f"""
        table, count = nn.Embedding(3, 2), torch.zeros(1, dtype=torch.long).cuda()
        for n, y in enumerate(DataLoader(labels(4000), 4)):
            step(y); table(count // 100)
            {keeping}
    """
    assert scanned(tmp_path, source)[0] == status


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("y = y + self.calls // 250", 3),
        ("if self.calls > 250: y = y + 1", 3),
        ("if self.calls % 50 == 0: print(self.calls)", 0),
    ],
)
def test_a_collate_function_that_goes_by_its_calls_is_left_out(tmp_path, line, status):
    source = f"""
        class Collate:
            calls = 0
            def __call__(self, rows):
                self.calls += 1
                y = torch.stack(rows)
                {line}
                return y
        loader = DataLoader(labels(400), 4, collate_fn=Collate())
        for epoch in range(3):
            for y in loader: step(y)
    """
    assert scanned(tmp_path, source)[0] == status


@pytest.mark.parametrize("transform", ["Shift()", "lambda y: shifted(y)"])
def test_a_count_in_a_transform_of_a_joined_dataset_is_left_out(tmp_path, transform):
    source = f"""
        calls = 0
        def shifted(y):
            global calls
            calls += 1
            return y + calls // 10**6
        class Shift:
            calls = 0
            def __call__(self, y):
                self.calls += 1
                return y + self.calls // 10**6
        class Rows(TensorDataset):
            def __getitem__(self, i): return self.transform(self.tensors[0][i])
        rows = Rows(labels(200)); rows.transform = {transform}
        for y in DataLoader(rows + rows, 4): step(y)
    """
    status, report = scanned(tmp_path, source)
    assert status == 3 and "go by a count of the earlier ones" in report["verdict"]


@pytest.mark.parametrize(
    ("after", "status"),
    [
        ("table(torch.arange(len(kept)))", 3),
        ("add_positions(torch.cat(kept))", 3),
        ("rows = torch.cat(kept); rows[torch.arange(len(rows))]", 0),
        ("nn.Embedding(400, 3)(torch.arange(len(torch.cat(kept))))", 0),
        ("for n in range(1, 50): add_positions(net(torch.ones(n, 2)))", 0),
    ],
)
def test_positions_for_what_a_cut_loop_collected_are_left_out(tmp_path, after, status):
    source = f"""
        table, kept = nn.Embedding(50, 3), []
        def add_positions(rows):
            return rows + table(torch.arange(rows.size(0)))
        for y in DataLoader(labels(400), 4):
            step(y); kept.append(net(y[:, None].repeat(1, 2).float()))
        {after}
    """
    assert scanned(tmp_path, source)[0] == status
