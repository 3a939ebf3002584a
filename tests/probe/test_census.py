"""The census: the checked argument over all the data, as its op would get it."""

import textwrap

import pytest

from tests.probe.jobs import probe
from tests.scan.jobs import scan

NET = """
net = nn.Linear(1, 3)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
def step(y, **options):
    scores = net(torch.ones(y.numel(), 1))
    F.cross_entropy(scores, y.reshape(-1), **options).backward()
    optimizer.step()
def labels(size, **planted):
    made = torch.arange(size) % 3
    for at, value in planted.items():
        made[int(at[2:])] = value
    return made
boxes = [torch.tensor([[90.0, 400, n % 3], [7, 8, 5 if n == 21 else 1]]) for n in range(30)]
"""


def census(folder, source, **settings):
    job = probe(folder, NET + textwrap.dedent(source), **settings)
    return job, job.pinpoint.census


def counts(split):
    return {each.value: (each.samples, each.elements) for each in split.values}


PLAIN = {0: (9, 9), 1: (10, 10), 2: (10, 10), 5: (1, 1)}
BOXES = {0: (10, 10), 1: (29, 39), 2: (10, 10), 5: (1, 1)}
# Each has 30 samples, of which only sample 21 is bad.
LOOPS = {
    "plain labels": ("for y in DataLoader(labels(30, at21=5), 4): step(y)", PLAIN),
    "a shift": ("for y in DataLoader(labels(30, at21=5) + 1, 4): step(y - 1)", PLAIN),
    "a column": ("for b in DataLoader(boxes, 4): step(b[..., 2].long())", BOXES),
    "a list of samples": (
        "for b in DataLoader(boxes, 4, collate_fn=list):\n  for r in b: step(r[:, 2].long())",
        BOXES,
    ),
    "such a list, joined": (
        "for b in DataLoader(boxes, 4, collate_fn=list): step(torch.cat(b)[:, 2].long())",
        BOXES,
    ),
    "a batch's size written out": (
        "for b in DataLoader(boxes, 5): step(b[..., 2].long().reshape(1, 1, 10))",
        BOXES,
    ),
    "rows that the model chooses": (
        """
for b in DataLoader(boxes, 5, collate_fn=torch.cat):
    order = net(torch.rand(10, 1))[:, 0].argsort()
    step((b + 1)[order][:, 2].long() - 1)""",
        BOXES,
    ),
    "a lookup table": (
        """
table = torch.tensor([2, 1, 0, 5])
for y in DataLoader(labels(30, at21=3), 4): step(table[y])""",
        {0: (10, 10), 1: (10, 10), 2: (9, 9), 5: (1, 1)},
    ),
    "a sampler that leaves samples out": (
        "for y in DataLoader(labels(40, at21=5, at35=-1), 4, sampler=list(range(30))): step(y)",
        PLAIN,
    ),
    "a stream": (
        """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return iter(labels(30, at21=5))
for y in DataLoader(Stream(), 4): step(y)""",
        PLAIN,
    ),
    "slices of a tensor": (
        "y = labels(30, at21=5)\nfor i in range(0, 30, 4): step(y[i : i + 4])",
        PLAIN,
    ),
    "a whole tensor": ("y = labels(30, at21=5)\nfor epoch in range(2): step(y)", PLAIN),
    "a shuffled tensor's column": (
        """
table = torch.stack(boxes)
for epoch in range(2):
    for rows in torch.randperm(30).split(4): step(table[rows][:, :, 2].long())""",
        BOXES,
    ),
    "a shuffle of the training rows": (
        """
y, training = labels(40, at21=5, at35=-1), torch.arange(30)
for rows in training[torch.randperm(30)].split(4): step(y[rows])""",
        PLAIN,
    ),
    "a view of the training part": (
        """
y = labels(40, at21=5, at35=-1)
y_train = y[:30]
for i in range(0, 30, 4): step(y_train[i : i + 4])""",
        PLAIN,
    ),
    "slices of an array": (
        "y = labels(30, at21=5).numpy()\nfor i in range(0, 30, 4): step(torch.tensor(y[i:][:4]))",
        PLAIN,
    ),
    "the training part of a tensor": (
        """
y, is_training = labels(40, at21=5, at35=-1), torch.arange(40) < 30
for epoch in range(2): step(y[is_training])""",
        PLAIN,
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_argument_is_counted_as_the_op_would_get_it(tmp_path, name):
    source, expected = LOOPS[name]
    _, found = census(tmp_path, source, trace_from=0)
    assert counts(found) == expected
    assert (found.read, found.size, found.min, found.max, found.distinct) == (30, 30, 0, 5, 4)
    assert [each.value for each in found.values if each.bad] == [5]
    assert (found.bad_samples, [each.sample for each in found.first_bad]) == (1, [21])


UNTRACED = {
    "a field": LOOPS["plain labels"],
    "a column": (
        "for b in DataLoader([b.long() for b in boxes], 4): F.one_hot(b[..., 2], 3)",
        BOXES,
    ),
    "a slice": LOOPS["slices of a tensor"],
    "a copy of a slice": (
        "y = labels(30, at21=5)\nfor i in range(0, 30, 4): step(y[i : i + 4].clone())",
        PLAIN,
    ),
}


@pytest.mark.parametrize("name", UNTRACED)
def test_a_step_that_was_not_traced_has_one_too(tmp_path, name):
    _, found = census(tmp_path, UNTRACED[name][0], first_trace=False)
    assert (counts(found), found.constants) == (UNTRACED[name][1], None)


UNKNOWABLE = {
    "a batch from a generator": """
        def batches(): yield from ([0, 1, 2], [2, 5, 1])
        for rows in batches():
            y = torch.tensor(rows)
            step(y)
        """,
    "one of a list of samples": "for rows in boxes: step(rows[:, 2].long())",
    "a lookup table that is no dataset": """
        y, table = labels(30, at21=3), torch.tensor([0, 1, 2, 5, 1, 1, 1, 1, 1])
        for rows in torch.randperm(30).split(2): step(table[y[rows]])
        """,
    "values that depend on the rest of the batch": """
        for y in DataLoader(labels(30, at21=5), 4): step(y - y.min())
        """,
    "a limit that follows the batch": """
        rows = [torch.arange(n % 3 + 3) + (n == 21) for n in range(30)]
        for ids in DataLoader(rows, 1): ids[0].float()[ids[0]]
        """,
    "rows that a mask may be there to drop": """
        y = labels(30, at3=-1, at21=5)
        for epoch in range(2):
            for rows in torch.randperm(30).split(6): step(y[rows][y[rows] >= 0])
        """,
}


@pytest.mark.parametrize("name", UNKNOWABLE)
def test_none_is_given_where_it_could_mislead(tmp_path, name):
    job, found = census(tmp_path, UNKNOWABLE[name], trace_from=0)
    assert (found, job.finding.facts.surveyed) == (None, None)


def test_the_other_splits_are_counted_though_the_job_has_not_reached_them(tmp_path):
    source = """
        whole = TensorDataset(labels(50, at21=5, at44=7) + 1)
        train_set, val_set = Subset(whole, range(30)), Subset(whole, range(30, 40))
        test_set = Subset(whole, range(40, 50))
        loaders = {"fit": DataLoader(train_set, 4), "check": DataLoader(val_set, 2)}
        pictures = DataLoader(TensorDataset(torch.rand(9, 2), labels(9)))
        for (y,) in loaders["fit"]: step(y - 1)  # shift
    """
    job, found = census(tmp_path, source)
    assert (found.name, found.distinct_in_all) == ('loaders["fit"]', 5)
    assert [(each.name, each.read, each.max, each.bad_samples) for each in found.splits] == [
        ('loaders["check"]', 10, 2, 0),
        ("test_set", 10, 7, 1),
    ]
    assert [(each.amount, each.line) for each in found.shifts] == [(-1, job.line("shift"))]


def test_the_jobs_own_constants_are_kept_from_earlier_steps(tmp_path):
    source = """
        rows = [labels(2 + n % 3) + (n == 201) * 3 for n in range(300)]
        pad = lambda rows: nn.utils.rnn.pad_sequence(rows, True, -1)
        for y in DataLoader(rows, 4, collate_fn=pad):
            real = y[y != -1]  # compared
            torch.zeros(3, dtype=torch.long).scatter_(0, real.clamp(0, 2), 1)
            cost = net(torch.ones(1))[real]
            wanted = torch.full((20,), 2)  # written
            wanted[cost.argsort()] = real
            step(wanted)
    """
    job, found = census(tmp_path, source)
    assert {(each.value, each.role, each.line) for each in found.constants} == {
        (-1, "compared", job.line("compared")),
        (2, "written", job.line("written")),
    }


def test_padding_and_the_ignored_value_are_told_from_the_data(tmp_path):
    source = """
        rows = [torch.tensor([1, 255, 2, 2][: 2 + n % 3]) for n in range(30)] + [labels(2) + 4]
        pad = lambda rows: nn.utils.rnn.pad_sequence(rows, True)
        for y in DataLoader(rows, 4, collate_fn=pad): step(y, ignore_index=255)
    """
    _, found = census(tmp_path, source)
    assert counts(found) == {1: (30, 30), 2: (20, 30), 4: (1, 1), 5: (1, 1), 255: (30, 30)}
    assert (found.min, found.max, found.max_valid, found.distinct) == (1, 5, 2, 4)
    assert [(each.value, each.role) for each in found.constants] == [(0, "padding")]


MASKS = """
    import os
    import numpy as np
    from PIL import Image
    home = os.path.dirname(__file__) or "."
    paths = [f"{{home}}/{{'new' if n > 17 else 'old'}}/{{n}}.png" for n in range(20)]
    for n, path in enumerate(paths):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        mask = Image.fromarray(np.uint8([[0, 1], [2, 40 if n in {bad} else 2]]))
        if n not in {grey}: mask.putpalette(list(range(255)))
        mask.save(path)
    class Masks(Dataset):
        def __len__(self): return 20
        def __getitem__(self, i): return torch.tensor(np.array(Image.open(paths[i]))).long()
    for y in DataLoader(Masks(), 4): step(y)
"""


@pytest.mark.parametrize(
    ("bad", "grey", "traits"),
    [
        ((5, 9), (5, 9), ["image-mode"]),
        ((18, 19), (3, 18, 19), ["folder"]),
        ((5, 18), (5,), []),
    ],
)
def test_only_what_sets_all_the_bad_files_apart_is_told(tmp_path, bad, grey, traits):
    _, found = census(tmp_path, MASKS.format(bad=bad, grey=grey))
    assert [each.trait for each in found.differences] == traits
    assert [each.file.rpartition("/")[2] for each in found.first_bad] == [f"{n}.png" for n in bad]
    assert found.first_bad[0].values == (0, 1, 2, 40)


def test_a_scan_gives_the_census_of_its_pass(tmp_path):
    source = NET + textwrap.dedent(MASKS.format(bad=(5, 9), grey=(5, 9)))
    found = scan(tmp_path, source)[1]["pinpoint"]["census"]
    assert [(each["value"], each["elements"]) for each in found["values"]] == [
        (0, 20),
        (1, 20),
        (2, 38),
        (40, 2),
    ]
    assert (found["read"], found["size"], found["bad_samples"]) == (20, 20, 2)
    assert [(each["bad"], each["good"]) for each in found["differences"]] == [("L", ["P"])]


def test_of_many_values_both_ends_are_listed_and_all_are_counted(tmp_path):
    source = """
        for ids in DataLoader(torch.arange(3000).view(-1, 2) * 2, 8): nn.Embedding(3000, 1)(ids)
    """
    _, found = census(tmp_path, source)
    assert [each.value for each in found.values] == [*range(0, 100, 2), *range(5900, 6000, 2)]
    assert (found.distinct, found.bad_samples, found.max_valid) == (3000, 750, 2998)


def test_slow_data_is_read_in_part_and_evenly(tmp_path):
    source = """
        import time
        from cudatriage.probe.data import census_taking
        census_taking.OWN_SECONDS = 0.5
        class Slow(Dataset):
            def __len__(self): return 50_000
            def __getitem__(self, i): return time.sleep(0.002) or 4 - i // 10_000
        for y in DataLoader(Slow(), 4): step(y)
    """
    _, found = census(tmp_path, source)
    assert found.read < 1000 and not found.is_whole
    assert (found.size, list(counts(found))) == (50_000, [0, 1, 2, 3, 4])


def test_a_loader_that_the_job_has_dropped_is_still_a_split(tmp_path):
    source = """
        first, second = labels(12), labels(30, at21=5)
        for y in DataLoader(first, 4): step(y)
        for y in DataLoader(second, 4): step(y)
    """
    _, found = census(tmp_path, source)
    assert [(each.name, each.read, each.max) for each in (found, *found.splits)] == [
        ("second", 30, 5),
        ("first", 12, 2),
    ]


def test_a_clean_scan_gives_each_index_check_its_census(tmp_path):
    source = """
for y in DataLoader(labels(40), 4):
    rows = net.weight[y - 1]
    step(y.masked_fill(y == 2, -100))
"""
    done, report = scan(tmp_path, NET + source)
    table, loss = report["audit"]["loaders"][0]["checks"]
    assert (done.returncode, table["limit"], table["census"]["read"]) == (0, 3, 40)
    assert [(each["value"], each["samples"]) for each in table["census"]["values"]] == [
        (-1, 14),
        (0, 13),
        (1, 13),
    ]
    assert ([each["amount"] for each in table["census"]["shifts"]], loss["census"]["shifts"]) == (
        [-1],
        [],
    )
    found = {(each["value"], each["role"]) for each in loss["census"]["constants"]}
    assert found == {(2, "compared"), (-100, "written")}
