"""What a scan costs beside an epoch and beside the bare loader, and whether its memory is flat.

Times are CPU seconds of the whole process tree, less what starting Python and torch costs.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
from PIL import Image

JOB = """
import resource, sys, numpy, torch
from PIL import Image
from torch import nn

kind, size, work = sys.argv[1], int(sys.argv[2]), sys.argv[3]
torch.set_num_threads(1)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return size

    def __getitem__(self, i):
        if kind == "text":
            return torch.arange(i, i + 64) % 1000, i % 10 if work != "bad" or i % 5 else -1
        if kind == "masks":
            return torch.ones(1, 1024, 1024), (torch.arange(2**20) + i).view(1024, 1024) % 3
        image = Image.open(f"{i % 20}.jpg").resize((128, 128))
        return torch.tensor(numpy.array(image)).permute(2, 0, 1) / 255, i % 10


if kind in ("text", "sliced"):
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Flatten(), nn.Linear(64 * 128, 10))
elif kind == "masks":
    model = nn.Conv2d(1, 3, 1)
else:
    model = nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.Flatten(), nn.Linear(256, 10))
optimizer = torch.optim.Adam(model.parameters())
if kind == "sliced":
    X, Y = torch.randint(1000, (size, 64)), torch.arange(size) % 10
    Y[::5000] = -1
    batches = ((X[rows], Y[rows]) for rows in torch.randperm(size).split(32))
    print(0, flush=True)
else:
    batches = torch.utils.data.DataLoader(Rows(), 4 if kind == "masks" else 32, shuffle=True)
for x, y in batches:
    if work != "load":
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
SCAN = [sys.executable, "-m", "cudatriage", "scan", "--"]
IDLE_SCAN = [*SCAN[:-1], "--max-idle=0", "--"]
TEXTS, IMAGES, MASKS, SHARE_TRAINED = 50_000, 4_000, 48, 50


def measure(folder: str, tool: list[str], *arguments: object) -> tuple[float, float]:
    """CPU seconds, and the job's peak memory in MB."""
    before = sum(os.times()[2:4])
    command = [*tool, sys.executable, "job.py", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == ("bad" in arguments), done.stderr
    return sum(os.times()[2:4]) - before, float(done.stdout)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        noise = numpy.random.default_rng(0).integers(256, size=(20, 375, 500, 3), dtype="uint8")
        for number, pixels in enumerate(noise):
            Image.fromarray(pixels).save(Path(folder, f"{number}.jpg"))
        start = min(measure(folder, [], "text", 1, "train")[0] for _ in range(2))
        epoch = measure(folder, [], "text", TEXTS // SHARE_TRAINED, "train")[0] - start
        epoch *= SHARE_TRAINED
        scan, peak = measure(folder, SCAN, "text", TEXTS, "train")
        larger_peak = measure(folder, SCAN, "text", 10 * TEXTS, "train")[1]
        print(f"text: an epoch {epoch:.0f} s, a scan {scan - start:.1f} s")
        print(f"  {epoch / (scan - start):.0f} times faster")
        print(f"  peak memory {peak:.0f} MB, and {larger_peak:.0f} MB at ten times the samples")
        scan = measure(folder, SCAN, "text", TEXTS, "bad")[0] - start
        print(f"  with every fifth sample bad {scan:.1f} s, {epoch / scan:.0f} times faster")
        runs = {"loader": ([], "load"), "epoch": ([], "train"), "scan": (SCAN, "train")}
        masks = {
            name: measure(folder, each[0], "masks", MASKS, each[1]) for name, each in runs.items()
        }
        for name, (seconds, peak) in masks.items():
            times = f"{seconds / masks['loader'][0]:.2f} and {peak / masks['loader'][1]:.2f} times"
            print(f"masks, with start-up: the {name} {seconds:.1f} s and {peak:.0f} MB, or {times}")
        scan = measure(folder, IDLE_SCAN, "sliced", TEXTS, "bad")[0] - start
        print(f"text, sliced by hand: {scan:.1f} s, with the job stopped as soon as it is idle")
        bare = measure(folder, [], "images", IMAGES, "load")[0] - start
        scan = measure(folder, SCAN, "images", IMAGES, "train")[0] - start
        print(f"images: the bare loader {bare:.1f} s, a scan {scan:.1f} s: {scan / bare:.2f} times")


if __name__ == "__main__":
    main()
