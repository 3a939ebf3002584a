"""What it costs to leave the probe on, beside autograd's anomaly mode.

A healthy job runs plain, under `watch`, under `run` and under anomaly mode. They take turns at
a few steps each, so that a change in the machine's speed meets them all, and the median ratio
counts. Each times its own steps: CPU time on the CPU, wall time on a GPU. On the CPU all share one
core. A second plain job shows how much of a ratio is noise.

Two starts of one job differ by a percent or two for as long as they run, with where their memory
lies. So all are started several times, and each figure is the mean of those rounds, with its
standard error.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, median, stdev

JOB = """
import itertools, json, os, resource, sys, time
import torch
from torch import nn

device, width, steps, compiled, anomaly = sys.argv[1], *map(int, sys.argv[2:])
torch.set_num_threads(1)
if device == "cpu" and hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
torch.manual_seed(1)
if device == "cuda":  # or two plain runs would differ
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
torch.autograd.set_detect_anomaly(bool(anomaly))
clock = time.process_time if device == "cpu" else time.perf_counter
VOCABULARY = 1000


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, width)
        self.encoder = nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)
        self.tags = nn.Linear(width, 20)

    def forward(self, words):
        return self.tags(self.encoder(self.words(words))).flatten(0, 1)


words = torch.randint(VOCABULARY, (8 * steps * 1000, width // 2))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(words, words % 20), 8, True)
model = Tagger().to(device)
model = torch.compile(model) if compiled else model
optimizer = torch.optim.Adam(model.parameters())
batches = (batch for _ in itertools.count() for batch in loader)
untimed = steps // 3  # these fill the caches again, after the other jobs' turns
for _ in sys.stdin:
    for step in range(steps):
        if step == untimed:
            start = clock()
        sentence, tags = next(batches)
        optimizer.zero_grad()
        sentence, tags = (each.to(device, non_blocking=True) for each in (sentence, tags))
        loss = nn.functional.cross_entropy(model(sentence), tags.flatten())
        loss.backward()
        optimizer.step()
    result = [loss.item(), torch.rand(()).item()]
    seconds = (clock() - start) / (steps - untimed)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"seconds": seconds, "result": result, "peak": peak / 1024}), flush=True)
"""
TOOL = [sys.executable, "-m", "cudatriage"]
# What goes before the job's command, and whether anomaly mode is on.
WAYS = {
    "watch": ([*TOOL, "watch", "--"], "0"),
    "run": ([*TOOL, "run", "--keep-compile", "--"], "0"),
    "anomaly": ([], "1"),
}
# glibc then keeps freed memory, as a GPU's allocator does. Otherwise how many pages a step faults
# in depends on the order of the heap, and differs by several percent between two plain jobs.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
SIZES = {"small": (32, 12), "large": (256, 1)}  # the model's width, and the steps in a turn


def take_turns(commands: list[list[str]], turns: int, folder: str) -> list[list[dict]]:
    """For each command, what it reported after each turn but the first, which warms it up."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    env = os.environ | STEADY_HEAP
    jobs = [subprocess.Popen(each, cwd=folder, env=env, text=True, **pipes) for each in commands]
    reports: list[list[dict]] = [[] for _ in jobs]
    order = list(zip(jobs, reports, strict=True))
    for _ in range(turns + 1):
        random.shuffle(order)  # or each would always find the caches as the same other left them
        for job, its_reports in order:
            print(file=job.stdin, flush=True)
            its_reports.append(json.loads(job.stdout.readline()))
    for job in jobs:
        job.communicate()
    return [its_reports[1:] for its_reports in reports]


def ratio(turns: list[dict], plain: list[dict]) -> float:
    return median(a["seconds"] / b["seconds"] for a, b in zip(turns, plain, strict=True))


def growth(turns: list[dict]) -> float:
    return turns[-1]["peak"] - turns[len(turns) // 2]["peak"]


def measure(size: str, options: argparse.Namespace, folder: str) -> bool:
    """Print the figures for one size of step. False if any way changed the job's result."""
    width, steps = SIZES[size]
    job = [sys.executable, "job.py", options.device, str(width), str(steps)]
    job.append(str(int(options.compile)))
    ways = {"plain": ([], "0"), "plain again": ([], "0"), **{n: WAYS[n] for n in options.ways}}
    commands = [[*prefix, *job, anomaly] for prefix, anomaly in ways.values()]
    rounds = [
        dict(zip(ways, take_turns(commands, options.turns, folder), strict=True))
        for _ in range(options.rounds)
    ]
    seconds = median(turn["seconds"] for each in rounds for turn in each["plain"])
    print(f"{size} step, {seconds * 1e3:.1f} ms:")
    unchanged = True
    for name in list(ways)[1:]:
        ratios = [ratio(each[name], each["plain"]) for each in rounds]
        error = f" +- {stdev(ratios) / len(ratios) ** 0.5:.3f}" if len(ratios) > 1 else ""
        same = all(each[name][-1]["result"] == each["plain"][-1]["result"] for each in rounds)
        unchanged &= same or name == "anomaly"
        print(
            f"  {name:12}{mean(ratios):.3f}x{error}; result {'unchanged' if same else 'CHANGED'};",
            f"peak memory +{max(growth(each[name]) for each in rounds):.1f} MB",
            f"over the last {options.turns // 2 * steps} steps",
        )
    return unchanged


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda", "sim"], default="cpu")
    parser.add_argument("--turns", type=int, default=60, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--compile", action="store_true", help="with Inductor")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        unchanged = [measure(size, options, folder) for size in options.sizes]
    return int(not all(unchanged))


if __name__ == "__main__":
    sys.exit(main())
