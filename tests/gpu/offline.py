"""`make test-gpu`: the GPU tests and the benchmark, with this Python's torch and no package index.

It ends within ten minutes, runs the most valuable tests first, and leaves one archive of logs,
reports, results and timings. `--rehearse` runs the same steps on the simulated device.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / "build" / "gpu-wheels"
EVIDENCE_VARIABLE = "CUDATRIAGE_GPU_EVIDENCE"
TEST_TOOLS = ("pytest>=8", "pytest-timeout", "pytest-xdist")
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
# Real logs come first: every reader and signature rests on them.
TEST_FILES = ("test_families.py", "test_jobs.py", "test_probe.py")
TOTAL_SECONDS, BENCHMARK_SECONDS, STOP_SECONDS = 550, 110, 10
ASK_TORCH = """
import sys, torch
print("Python", sys.version.split()[0], "torch", torch.__version__, "CUDA", torch.version.cuda)
if sys.argv[1] == "cuda":
    assert torch.cuda.is_available(), "torch sees no GPU"
    print(torch.cuda.device_count(), "x", torch.cuda.get_device_name())
torch.ones(1, device=sys.argv[1]).item()
"""


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [*project["dependencies"], *TEST_TOOLS]


def gather(python_version):
    shutil.rmtree(WHEELS, ignore_errors=True)
    target = ["--python-version", python_version, *(f"--platform={name}" for name in PLATFORMS)]
    download = ["download", "--only-binary=:all:", *target, "--dest", WHEELS, *requirements()]
    if subprocess.call([*PIP, *download]):
        sys.exit("The wheels could not be downloaded.")
    megabytes = sum(wheel.stat().st_size for wheel in WHEELS.iterdir()) / 1e6
    print(f"Take {WHEELS.relative_to(ROOT)} ({megabytes:.0f} MB) along with the repository.")


def install(site):
    if not WHEELS.is_dir():
        sys.exit(f"{WHEELS} is missing. Run `make gpu-wheels` where there is a package index.")
    offline = ["--isolated", "--no-index", "--find-links", WHEELS, "--target", site]
    if subprocess.call([*PIP, "install", *offline, "--no-warn-conflicts", *requirements()]):
        sys.exit("The wheels do not fit. Run `make gpu-wheels GPU_PYTHON=X.Y` for this Python.")


def run_stage(command, output, variables, seconds):
    """Gives its exit status, or None where it ran out of time."""
    with output.open("wb") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
        stage = subprocess.Popen(command, cwd=ROOT, env=variables, process_group=0, **streams)
    try:
        return stage.wait(max(seconds, 1))
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(stage.pid, signal.SIGINT)  # on which pytest still writes its results
            stage.wait(STOP_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(stage.pid, signal.SIGKILL)


def stages(device, evidence):
    """Each one's name, its command, and the seconds that it must leave for those after it."""
    workers = min(8, len(os.sched_getaffinity(0)))
    tests = [
        *(sys.executable, "-m", "pytest", "-v", "-ra", "-p", "no:cacheprovider"),
        *("-m", "gpu" if device == "cuda" else "not gpu", f"--junitxml={evidence}/tests.xml"),
        *(f"--numprocesses={workers}", "--maxschedchunk=1", "--timeout=180"),
        *(f"tests/gpu/{name}" for name in TEST_FILES),
    ]
    turns = "30" if device == "cuda" else "1"  # the simulator's times mean nothing
    benchmark = [sys.executable, "benchmarks/probe.py", "--device", device, "--turns", turns]
    benchmark += ["--rounds", "1"]
    return [("tests", tests, BENCHMARK_SECONDS), ("benchmark", benchmark, 0)]


def run_all(device, archive, scratch):
    deadline = time.monotonic() + TOTAL_SECONDS
    site, evidence = scratch / "site", scratch / ("gpu" if device == "cuda" else "simulated")
    evidence.mkdir()
    paths = [ROOT, site, *[ROOT / "tests/simulator/site-packages"] * (device == "sim")]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    ask = [sys.executable, "-c", ASK_TORCH, device]
    if run_stage(ask, evidence / "machine.txt", variables, 120) != 0:
        sys.exit(f"{(evidence / 'machine.txt').read_text()}No usable GPU, so nothing was tested.")
    install(site)
    results = {}
    for name, command, reserve in stages(device, evidence):
        # The tests put the simulator on the path of their jobs, and keep it off their own.
        own = {"PYTHONPATH": os.pathsep.join(map(str, paths[:2]))} if name == "tests" else {}
        start, output = time.monotonic(), evidence / f"{name}.txt"
        print(f"Running the {name}...", flush=True)
        own[EVIDENCE_VARIABLE] = str(evidence)
        status = run_stage(command, output, variables | own, deadline - start - reserve)
        results[name] = {"status": status, "seconds": round(time.monotonic() - start)}
        print(*output.read_text(errors="replace").splitlines()[-25:], sep="\n")
        print(f"The {name}: {'out of time' if status is None else f'exit status {status}'}.")
    (evidence / "timings.json").write_text(json.dumps(results, indent=1))
    archive.parent.mkdir(parents=True, exist_ok=True)
    packed = shutil.make_archive(scratch / "packed", "gztar", scratch, evidence.name)
    print(f"Logs, reports and results: {shutil.move(packed, archive)}")
    return int(any(result["status"] != 0 for result in results.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gather", metavar="X.Y", help="only download the wheels for that Python")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--archive", type=Path, default=ROOT / "build" / "gpu-results.tar.gz")
    options = parser.parse_args()
    if options.gather:
        return gather(options.gather)
    with tempfile.TemporaryDirectory() as scratch:
        return run_all("sim" if options.rehearse else "cuda", options.archive, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
