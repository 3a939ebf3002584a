"""The one definition of a process's rank."""

from __future__ import annotations

import os
import sys
from typing import Any

from .debug_log import tolerated

# The innermost launcher first: under Slurm, one task can hold a whole node of ranks.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_group: tuple[int, int] | None = None  # kept, so that the rank outlasts destroy_process_group


def rank_and_world_size() -> tuple[int, int] | tuple[None, None]:
    """As torch.distributed knows them, or until then as the launcher tells them."""
    told = ((os.environ.get(rank, ""), os.environ.get(size, "")) for rank, size in _VARIABLES)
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
