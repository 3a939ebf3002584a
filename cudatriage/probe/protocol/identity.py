"""Who this process is: its job, its program and its rank, as launchers and torch tell them."""

from __future__ import annotations

import os
import sys
from typing import Any

from .debug_log import tolerated

JOB_VARIABLE = "CUDATRIAGE_JOB"
PARENT_VARIABLE = "CUDATRIAGE_PARENT"
GPU_VARIABLE = "CUDATRIAGE_GPU"
PASSED_DOWN = (JOB_VARIABLE, PARENT_VARIABLE, GPU_VARIABLE)  # from a probed process to its children
SCHEDULERS = {
    "SLURM_JOB_ID": "slurm",  # each task of an array has its own
    "PBS_JOBID": "pbs",
    "LSB_JOBID": "lsf",
    "RAY_JOB_ID": "ray",
    "PMIX_NAMESPACE": "mpi",
}
LAUNCHERS = """
    torchrun torch.distributed.run torch.distributed.launch accelerate accelerate-launch
    accelerate.commands.launch deepspeed
""".split()
# The innermost launcher first: under Slurm, one task can hold a whole node of ranks.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_group: tuple[int, int] | None = None  # kept, so that the rank outlasts destroy_process_group


def host() -> str:
    return os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")


def _command_line() -> list[str]:
    """The whole of it, with the interpreter's own options. Empty where it cannot be had."""
    if hasattr(sys, "orig_argv"):
        return sys.orig_argv
    try:  # before Python 3.10
        with open("/proc/self/cmdline", "rb") as words:
            return [os.fsdecode(word) for word in words.read().split(b"\0")[:-1]]
    except OSError:
        return []


def program() -> str:
    """The script's file name, or the module given to `python -m`."""
    arguments: list[str] = getattr(sys, "argv", None) or [""]
    original = _command_line() if arguments[0] == "-m" else []
    if len(original) > len(arguments):
        return original[-len(arguments)]
    name = os.path.basename(arguments[0])
    return name[:-4] if name.endswith(".exe") else name


def job(own_name: str) -> str:
    """A name shared by all processes of one job, on whatever host, and by no others."""
    variables = os.environ
    parts = [f"{kind}-{variables[name]}" for name, kind in SCHEDULERS.items() if name in variables]
    if "RAY_JOB_ID" in variables:  # every cluster numbers its jobs from 1
        parts += [word[-8:] for word in sys.argv if word.startswith("--cluster-id=")]
    rendezvous, inherited = variables.get("TORCHELASTIC_RUN_ID"), variables.get(JOB_VARIABLE)
    # A job that was submitted from Python has inherited the submitter's name.
    if rendezvous is None and inherited and all(f"{part}-" in f"{inherited}-" for part in parts):
        return inherited
    if rendezvous not in (None, "none"):
        parts.append(f"torchrun-{rendezvous}")
    elif "WORLD_SIZE" in variables and "MASTER_PORT" in variables:
        parts.append(f"port-{variables['MASTER_PORT']}")
    return "-".join(parts) or own_name


def requeues() -> int:
    """How often the scheduler has started the job afresh."""
    count = os.environ.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def rank_and_world_size() -> tuple[int, int] | tuple[None, None]:
    """As torch.distributed knows them, or until then as the launcher tells them."""
    told = ((os.environ.get(rank, ""), os.environ.get(size, "")) for rank, size in _RANK_VARIABLES)
    numbers = (
        (int(rank), int(size)) for rank, size in told if rank.isdecimal() and size.isdecimal()
    )
    return process_group() or next(numbers, None) or (None, None)


def process_group() -> tuple[int, int] | None:
    global _group
    distributed: Any = sys.modules.get("torch.distributed")
    with tolerated("ask torch for the rank"):
        # It may be half imported, or missing from this build.
        if hasattr(distributed, "get_world_size") and distributed.is_initialized():
            _group = int(distributed.get_rank()), int(distributed.get_world_size())
    return _group
