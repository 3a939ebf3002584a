"""The few values of an integer tensor that decide whether it is like those seen before."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..tensors import Path

MARKERS = (-100, -1, 255)
_INTEGERS = frozenset([torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])


def is_integer(tensor: Tensor) -> bool:
    return tensor.dtype in _INTEGERS


def notable_values(tensor: Tensor) -> set[int]:
    """Its ends, and its ends apart from the markers, which would hide a label of 19 behind 255."""
    low, high = map(int, torch.aminmax(tensor))
    if low not in MARKERS and high not in MARKERS:
        return {low, high}
    values = distinct_values(tensor, low, high)
    plain = [value for value in (*values[:3], *values[-2:]) if value not in MARKERS]
    return {*(marker for marker in MARKERS if marker in values), *plain[:1], *plain[-1:]}


def distinct_values(tensor: Tensor, low: int, high: int) -> list[int]:
    if high - low > 2**16:
        return list(tensor.unique().tolist())
    counts = torch.bincount(tensor.flatten().long() - low)  # many times quicker than sorting
    return list((counts.nonzero()[:, 0] + low).tolist())


def field_name(path: Path) -> str:
    """Such as `batch[1]["labels"]`."""
    return "batch" + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in path)


@functools.lru_cache(maxsize=4096)
def field_kind(path: Path) -> Path:
    """One name for a field that a batch keeps once for each sample, as in targets[3]["labels"]."""
    return (*path[:1], *(0 if isinstance(key, int) else key for key in path[1:]))
