"""Each row that a scan lists has the file and line that its value came from."""

import random

import pytest

from tests.scan.jobs import scan

pytestmark = pytest.mark.slow

RATINGS = """
import csv, random
with open("ratings.csv", "w") as out:
    print("id,item,user", file=out)
    for n in range(400): print(f"r{n},{n * 11 % 70},{1 + n % 60}", file=out)
rows = [row for row in csv.DictReader(open("ratings.csv")) if int(row["id"][1:]) % 7]
random.Random(1).shuffle(rows)
pairs = torch.tensor([[int(row["item"]), int(row["user"])] for row in rows])
users = nn.Embedding(50, 1).cuda()
optimizer = torch.optim.SGD(users.parameters(), 0.1)
for (x,) in DataLoader(TensorDataset(pairs), 16):
    users(x.cuda()[:, 1] - 1).sum().backward()
    optimizer.step()
"""


def test_every_listed_row_has_its_own_line(tmp_path):
    _, report = scan(tmp_path, RATINGS)
    kept = [n for n in range(400) if n % 7]
    random.Random(1).shuffle(kept)
    expected = [(at, n + 2, str(user)) for at, n in enumerate(kept) if (user := 1 + n % 60) > 50]
    rows = report["audit"]["loaders"][0]["bad"]
    found = [(row["sample"], row["source"]["line"], row["source"]["cell"]) for row in rows]
    assert sorted(found) == expected
