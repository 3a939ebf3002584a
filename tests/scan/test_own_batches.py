"""A scan reads the batches that a job makes without a DataLoader."""

import pytest

from tests.scan.jobs import listed, scan

DATA = """
import numpy
X = torch.arange(600 * 4).view(600, 4) % 50
Y = torch.arange(600) % 5 + 1
X[[411, 590], 2] = 50
Y[[7, 533]] = 0
table, head = nn.Embedding(50, 3), nn.Linear(3, 5)
optimizer = torch.optim.SGD([*table.parameters(), *head.parameters()], 0.1)

def step(x, y):
    F.cross_entropy(head(table(x.cuda()).mean(1)), y.cuda() - 1).backward()
    optimizer.step()
"""
ALL = [7, 411, 533, 590]
# Each loop would not reach the late rows by itself before it is stopped.
LOOPS = {
    "slices": ("for i in range(0, 600, 4):\n    step(X[i : i + 4], Y[i : i + 4])", ALL),
    "a permutation": (
        "order = torch.randperm(600)\nfor i in range(0, 600, 4):\n"
        "    rows = order[i : i + 4]\n    step(X[rows, :], Y.index_select(0, rows))",
        ALL,
    ),
    "a split's own rows": (
        "own = torch.randperm(500)\nfor rows in own.split(4):\n    step(X[rows], Y[rows])",
        [7, 411],
    ),
    "a shuffled copy": (
        "order = torch.randperm(550)\nX, Y = X[order], Y[order]\n"
        "for x, y in zip(X.split(4), Y.split(4)):\n    step(x, y)",
        [7, 411, 533],
    ),
    "random rows from NumPy": (
        "while True:\n    rows = numpy.random.randint(0, 600, 4)\n    step(X[rows], Y[rows])",
        ALL,
    ),
    "one row at a time": ("for i in range(600):\n    step(X[i][None], Y[i][None])", ALL),
    "a generator": (
        "rows = list(zip(X.tolist(), Y.tolist()))\ndef batches():\n"
        "    for i in range(0, 600, 4):\n        x, y = zip(*rows[i : i + 4])\n"
        "        yield {'x': torch.tensor(x), 'y': torch.tensor(y)}\n"
        "for batch in batches():\n    step(**batch)",
        ALL,
    ),
    "an iterator": (
        "class Batches:\n    at, x, y = 0, X.tolist(), Y.tolist()\n"
        "    def __iter__(self):\n        return self\n    def __next__(self):\n"
        "        if self.at == 600:\n            raise StopIteration\n        self.at += 4\n"
        "        return [torch.tensor(each[self.at - 4 : self.at]) for each in (self.x, self.y)]\n"
        "for x, y in Batches():\n    step(x, y)",
        ALL,
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_bad_rows_are_listed_without_training_on_them(tmp_path, name):
    loop, expected = LOOPS[name]
    done, report = scan(tmp_path, DATA + loop, "--max-idle", "0")
    assert (done.returncode, listed(report)) == (1, [expected]), done.stderr
    assert "whatever the job does later" in report["audit"]["left_out"][-1]
    assert report["pinpoint"]["dataset"]["file"] is None  # and so no file of the probe's
    values = {row["sample"]: row["value"] for row in report["audit"]["loaders"][0]["bad"]}
    assert (values[7], values[411]) == (-1, 50)


SMALL = "X, Y = X[:40].clone(), Y[:40].clone()\n"
SPARED = {
    "rows that the loop stops short of": (
        "Y[7], Y[38] = 1, 0\nfor i in range(0, 32, 4):\n    step(X[i : i + 4], Y[i : i + 4])"
    ),
    "rows that the step skips": (
        "for i in range(0, 40, 4):\n    x, y = X[i : i + 4], Y[i : i + 4]\n"
        "    if 0 not in y.tolist():\n        step(x, y)"
    ),
    "a generator's batch that the step skips": (
        "def batches():\n    for x, y in zip(X.view(10, 4, 4).tolist(), Y.view(10, 4).tolist()):\n"
        "        yield torch.tensor(x), torch.tensor(y)\n"
        "for x, y in batches():\n    if 0 not in y.tolist():\n        step(x, y)"
    ),
}


@pytest.mark.parametrize("name", SPARED)
def test_a_row_that_cannot_fail_the_job_is_not_listed(tmp_path, name):
    done, report = scan(tmp_path, DATA + SMALL + SPARED[name])
    assert (done.returncode, listed(report)) == (0, [[]]), done.stderr


@pytest.mark.parametrize(
    ("rows", "status"), [("slice(i, i + 4)", 0), ("torch.randint(40, (2,))", 3)]
)
def test_a_job_that_ends_is_clean_only_if_its_steps_checked_what_the_pass_could_not(
    tmp_path, rows, status
):
    loop = f"""
Y[7] = 1
for i in range(0, 40, 4):
    rows = {rows}
    step(X[rows] % 2, torch.tensor((Y[rows] * 0 + i % 3 + 1).tolist()))
"""
    done, report = scan(tmp_path, DATA + SMALL + "X, Y = X % 2, Y * 0 + 1" + loop)
    assert (done.returncode, listed(report)) == (status, [[]]), done.stderr


def test_slices_that_the_job_writes_through_stay_views(tmp_path):
    loop = """
out = torch.zeros(40)
for i in range(8, 40, 4):
    step(X[i : i + 4], Y[i : i + 4])
    out[i : i + 4].add_(1)
print("sum", int(out.sum()))
"""
    done, report = scan(tmp_path, DATA + SMALL + loop)
    assert "sum 32" in done.stdout
    assert report["audit"]["loaders"][0]["name"] == "X, Y"


def test_a_row_of_tokens_that_windows_are_cut_from_is_read_whole(tmp_path):
    source = """
    text = torch.arange(50_000) * 37 % 50
    text[[30_000, 49_000]] = 50
    table = nn.Embedding(50, 3)
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    while True:
        starts = torch.randint(len(text) - 16, (3,))
        table(torch.stack([text[at : at + 16] for at in starts])).sum().backward()
        optimizer.step()
    """
    done, report = scan(tmp_path, source, "--max-idle", "0")
    assert (done.returncode, listed(report)) == (1, [[30_000, 49_000]]), done.stderr
    assert report["pinpoint"]["source"]["entries"] == ["text[30000]"]


def test_a_tensor_that_is_sliced_twice_is_counted_once(tmp_path):
    loop = """
for i in range(0, 596, 4):
    table(X[i : i + 4]).sum().backward()
    F.one_hot(X[i + 1 : i + 5], 50)
    optimizer.step()
"""
    _, report = scan(tmp_path, DATA + loop, "--max-idle", "0")
    assert listed(report) == [[411, 590]] * 2
    assert report["verdict"].startswith("2 of the 600 samples checked are bad.")
