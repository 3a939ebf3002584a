"""Tells the user what a job did not get because its Python or its torch is old."""

from collections.abc import Callable

from cudatriage.facts.run_facts import AttemptResult
from cudatriage.report import NextStep

NEEDS = "Python 3.9 and torch 2.1"
CHECKED = (
    "That checks only the class losses, binary_cross_entropy, embedding, one_hot, gather, scatter "
    "and index_select, where Python calls them. It does not check indexing such as x[i], and gives "
    "no origin, source file or capsule."
)
UNCHECKED = {
    "scan": f"`cudatriage scan` needs {NEEDS}.",
    "watch": "That cannot check an op without waiting for the GPU, so `watch` checked nothing.",
    "run": "That had no checks, step count or CPU fallback here. They need torch 1.7.",
}


def what_is_missing(attempt: AttemptResult) -> list[str]:
    """Warnings, where any of the job's processes had only the basic checks."""
    processes = attempt.processes if attempt.small_probe else attempt.workers
    old, conditions = [process for process in processes if process.small_probe], attempt.conditions
    if not old:
        return []
    python, torch = (old[0].environment.get(name, "unknown") for name in ("python", "torch"))
    is_checked = any(process.checking for process in old)
    warnings = [
        f"With Python {python} and torch {torch}, the job got only the basic checks. "
        f"{CHECKED if is_checked else UNCHECKED.get(conditions.mode, '')}"
    ]
    if conditions.keep_going:
        warnings.append(
            f"--keep-going needs {NEEDS}. No value was replaced, and no bad sample after the "
            "first can be listed."
        )
    if conditions.resume:
        warnings.append(f"--resume needs {NEEDS}, so no checkpoint was looked for.")
    return warnings


def way_to_checks(attempt: AttemptResult, rerun_with: Callable[[str], str]) -> NextStep | None:
    """For an attempt that checked nothing."""
    if not attempt.small_probe or attempt.conditions.mode == "run":
        return None
    return NextStep("From torch 1.7 on, a rerun finds the first bad value:", rerun_with(""))
