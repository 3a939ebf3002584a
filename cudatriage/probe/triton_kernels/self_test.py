"""Tries the checked interpreter on known kernels, since it leans on names that Triton may change.

A version that would miss a fault, blame a healthy launch or compute wrongly is then not used.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from .. import torch_compat
from ..protocol import debug_log
from .arguments import KernelLaunch

triton: Any = importlib.import_module("triton")
tl: Any = importlib.import_module("triton.language")


def _move_rows(ids: Any, table: Any, sums: Any, counts: Any, limit: Any) -> None:
    row, columns = tl.load(ids + tl.program_id(0)), tl.arange(0, 4)
    tl.device_assert(row != limit, "the limit")
    total = tl.zeros((4,), tl.bfloat16)
    for _ in range(limit - limit + 2):
        total += tl.load(table + row * 3 + columns, mask=columns < 3, other=0.0)
    tl.store(sums + row, tl.sum(total))
    tl.atomic_add(counts + row, 1)


@functools.cache
def failure() -> str | None:
    """Why this Triton cannot be used, or None if it can."""
    try:
        with torch_compat.without_dispatch_modes():
            reason = _first_wrong_answer()
    except Exception as error:
        debug_log.write(f"survived: Triton's interpreter failed the self-test: {error!r}")
        reason = repr(error)[:200]
    return reason and f"Triton {triton.__version__} failed the test of its interpreter ({reason})"


def _first_wrong_answer() -> str | None:
    from .interpreting import checked_interpreter

    kernel = triton.JITFunction(_move_rows)
    # The fault that is due, then the rows of the table, the sizes of the outputs, and the limit.
    cases = (
        (None, 3, 3, 3, 9),
        ("load", 2, 3, 3, 9),
        ("store", 3, 2, 3, 9),
        ("atomic", 3, 3, 2, 9),
        ("assert", 3, 3, 3, 2),
    )
    for due, rows, sum_count, count_count, limit in cases:
        # Each tensor is cut from a larger block, so that a check that fails does no harm.
        ids, table = _tensor([0, 2], torch.int64), _tensor([1] * rows * 3, torch.bfloat16)
        sums, counts = (
            _tensor([0] * sum_count, torch.float32),
            _tensor([0] * count_count, torch.int32),
        )
        launch = KernelLaunch.of(kernel, (2,), (ids, table, sums, counts, limit), {"debug": True})
        for pointer, tensor in zip(launch.pointers, (ids, table, sums, counts)):
            pointer.end = pointer.start + tensor.numel() * tensor.element_size()
        outcome = checked_interpreter().run(launch)
        found = outcome.first and (outcome.first.access, outcome.source, list(outcome.by_element))
        if due and found != (due, "ids", [1]):
            return f"it missed a bad {due}"
        if not due and (found or (sums.tolist(), counts.tolist()) != ([6, 0, 6], [1, 0, 1])):
            return "it got a healthy kernel wrong"
    return None


def _tensor(values: list[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(values + [0] * 16, dtype=dtype, device="cpu")[: len(values)]
