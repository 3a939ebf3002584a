"""What `run` adds to a crash, and what `fix` costs beside `run`, on a table of 50,000 rows.

Times are seconds on the clock, the best of three, since the user waits for them.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS = 50_000
JOB = """
import sys, pandas, torch
from torch.utils.data import DataLoader, TensorDataset

CLASSES = 5
table = pandas.read_csv(sys.argv[1]).sample(frac=1, random_state=0)
data = TensorDataset(torch.tensor(table[["a", "b"]].values).float(), torch.tensor(table.y.values))
model = torch.nn.Linear(2, CLASSES)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x, y in DataLoader(data, 256):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
"""
LABELS = {
    "too-few-classes": lambda row: row % 7,
    "one-bad-cell": lambda row: 55 if row == 31_337 else row % 5,
}


def seconds(folder: str, *command: str) -> float:
    times = []
    for _ in range(3):
        began = time.monotonic()
        subprocess.run(command, cwd=folder, capture_output=True)
        times.append(time.monotonic() - began)
    return min(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(JOB)
        for name, label in LABELS.items():
            rows = (f"{row % 97},{row % 89},{label(row)}\n" for row in range(ROWS))
            Path(folder, f"{name}.csv").write_text("a,b,y\n" + "".join(rows))
            job = (sys.executable, "train.py", f"{name}.csv")
            tool = (sys.executable, "-m", "cudatriage")
            crash = seconds(folder, *job)
            run = seconds(folder, *tool, "run", "--", *job)
            fix = seconds(folder, *tool, "fix", "-o", "fix.json", "--", *job)
            report = json.loads(Path(folder, "fix.json").read_text())
            found = report["pinpoint"]
            line = (found["source"] or {}).get("line")
            print(
                f"{name}: the crash takes {crash:.1f} s, run {run - crash:.1f} s more, and fix "
                f"{fix / run:.1f} times run ({report['fix']['outcome']}; "
                f"{found['census']['read']:,} samples counted; line {line})"
            )


if __name__ == "__main__":
    main()
