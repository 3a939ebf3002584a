import json

import pytest

from cudatriage.diagnosis.from_runs.audit_totals import audit_totals
from cudatriage.probe.protocol.records import AuditIncrement, Identity, record_line
from cudatriage.probe.protocol.scan_results import BadSample, FieldCheck
from cudatriage.runner.record_reader import Records
from tests.probe.jobs import probe
from tests.support import run_script

LOOP = """
class Scans(Dataset):
    def __init__(self):
        self.mask_files = [f"masks/{{i}}.png" for i in range(60)]
        self.x, self.y = torch.rand(60, 4) + 1, torch.randint(1, 3, (60, 4))
        {spoil}
    def __len__(self): return 60
    def __getitem__(self, i): return self.x[i], self.y[i]
data, linear, table = Scans(), nn.Linear(4, 3), nn.Embedding(3, 3)
original = data.y.clone()
optimizer = torch.optim.Adam([*linear.parameters(), *table.parameters()])
for epoch in range(2):
    for x, y in DataLoader(data, 16, shuffle=True):
        optimizer.zero_grad()
        ({loss}).backward()
        optimizer.step()
assert torch.equal(original, data.y)
"""
BAD = (7, 8, 9, 41)
SEGMENT = "F.cross_entropy(linear(x)[..., None].expand(-1, 3, 4), {})"


def audited(folder, spoil, loss):
    return probe(folder, LOOP.format(spoil=spoil, loss=loss), keep_going=True)


@pytest.mark.parametrize(
    ("spoil", "loss", "value"),
    [
        ("self.y[[7, 8, 9, 41], 1:3] = 255", SEGMENT.format("y"), 255),
        ("self.y[[7, 8, 9, 41], 1:3] = 0", SEGMENT.format("y - 1"), -1),
        ("self.y[[7, 8, 9, 41], 1:3] = 3", "table(y.t()).sum()", 3),
        ("self.y[[7, 8, 9, 41], 1:3] = 3", "linear(x).gather(1, y).sum()", 3),
    ],
)
def test_every_bad_sample_is_listed(tmp_path, spoil, loss, value):
    audit = audited(tmp_path, spoil, loss).audit
    (group,) = audit.groups
    assert audit.samples == group.samples == BAD and audit.complete
    assert (group.value, group.count, audit.unattributed) == (value, 16, 0)
    assert group.paths == tuple(f"masks/{i}.png" for i in BAD)
    assert audit.summary == f"4 of 60 samples are bad; {value} appeared only in these files."
    assert sum(each.count for each in audit.histogram) == 2 * 60 * 4
    assert [(each.low, each.count) for each in audit.histogram if each.bad] == [(value, 16)]


def test_samples_that_make_nan_are_listed_and_the_weights_survive(tmp_path):
    loss = "F.binary_cross_entropy(linear(x.sqrt()).sigmoid(), torch.ones(len(x), 3))"
    audit = audited(tmp_path, "self.x[[7, 8, 9, 41], 0] = -1", loss).audit
    assert (audit.samples, audit.complete) == (BAD, True)


def test_nan_weights_end_the_audit(tmp_path):
    loss = "F.binary_cross_entropy(linear(x).sigmoid(), torch.ones(len(x), 3)) * torch.nan"
    job = audited(tmp_path, "pass", loss)
    assert job.finding.facts.fatal and not job.audit.complete
    assert "weights are no longer finite" in job.audit.summary


@pytest.mark.slow
def test_a_million_violations_make_a_small_record(tmp_path):
    source = """
        ids = torch.arange(10, 1_000_010).view(500, 2000)
        for (y,) in DataLoader(TensorDataset(ids), 50):
            torch.zeros(10)[y]
    """
    job = probe(tmp_path, source, keep_going=True)
    assert job.audit.violations == 1_000_000 and job.audit.samples == tuple(range(500))
    assert len(job.audit.groups) <= 201 and len(job.audit.histogram) <= 520
    assert (tmp_path / "train.jsonl").stat().st_size < 300_000


def test_the_histogram_is_whole_when_max_steps_ends_the_run(tmp_path):
    source = """
        import torch
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
        for labels in torch.utils.data.DataLoader([7] + [1] * 99, 5):
            torch.nn.functional.one_hot(labels.cuda(), 2)
            optimizer.step()
    """
    audit = run_script(tmp_path, source, "--keep-going", "--max-steps", "4")[1]["audit"]
    assert [(each["low"], each["count"]) for each in audit["histogram"]] == [(1, 19), (7, 1)]
    assert (audit["samples"], audit["complete"]) == ([0], False)


def test_each_bad_value_of_a_sample_has_its_row_with_a_count(tmp_path):
    spoil = "self.y[7, :3] = torch.tensor([38, 75, 75])"
    audit = audited(tmp_path, spoil, SEGMENT.format("y")).audit
    (loader,) = audit.loaders
    assert [(row.sample, row.value, row.count) for row in loader.bad] == [(7, 38, 1), (7, 75, 2)]
    assert [(each.value, each.count, each.samples) for each in audit.groups] == [
        (75, 4, (7,)),
        (38, 2, (7,)),
    ]


def test_ranks_that_number_their_checks_differently_are_joined():
    loss, table = FieldCheck((), "cross_entropy"), FieldCheck((), "embedding")
    ranks = [
        AuditIncrement(0, "Rows", "Rows of 9", 9, checks, bad=[BadSample(sample, 0, 5, 1)])
        for sample, checks in [(1, [loss]), (2, [table, loss]), (1, [loss])]
    ]
    groups = audit_totals(ranks).groups
    assert [(each.op, each.samples) for each in groups] == [
        ("cross_entropy", (1,)),
        ("embedding", (2,)),
    ]


def test_the_records_of_an_earlier_release_give_the_same_audit(tmp_path):
    group = {"site": {"file": "train.py", "line": 9}, "op": "one_hot", "value": 7}
    old = {
        "groups": [
            group | {"dataset": "Rows of 9", "count": 5, "listed": [[2, "b.png"], [4, None]]},
            group | {"dataset": None, "count": 3, "listed": []},
        ],
        "samples": {"Rows of 9": [2, 4, 8]},
        "sizes": {"Rows of 9": 9},
        "unattributed": 3,
        "histograms": {"one_hot input 3": [[0, 0, False, 11], [7, 7, True, 8]]},
        "stopped": "the weights are no longer finite",
    }
    line = {"kind": "audit", "time": 1.0, "rank": None, "world_size": None, "fields": old}
    start = record_line(Identity("job", "launch", 1, "host", 1, "name"))
    (tmp_path / "old.jsonl").write_bytes(start + json.dumps(line).encode())
    records = Records([tmp_path])
    records.refresh(final=True)
    audit = audit_totals(records.processes[0].audits)
    assert (audit.samples, audit.dataset_size, audit.complete) == ((2, 4, 8), 9, False)
    assert (audit.violations, audit.unattributed, len(audit.histogram)) == (8, 3, 2)
    assert [(each.count, each.samples, each.paths) for each in audit.groups] == [
        (5, (2, 4), ("b.png",)),
        (3, (), ()),
    ]
