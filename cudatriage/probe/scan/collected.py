"""Notices positions that number what a cut loop has collected, which a whole pass would outgrow.

A scan leaves three batches in `features`, so this passes although the job fails:

    features = [encoder(patches) for patches in loader]   # 900 patches in all
    table_of_512(torch.arange(len(torch.cat(features))))
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from ..checks.requirement import Requirement
from ..context.stack import copy_of_locals, describe, is_user, job_stack
from ..history.field_ranges import is_integer
from ..tensors import is_dense

_MOST_ADDED = 2  # positions, as for a class token


class CutPass(NamedTuple):
    batches: int  # that the job was given
    batch_size: int
    size: int | None  # the samples of a whole pass, if that is known

    def would_outgrow(self, need: Requirement, is_from_a_batch: Callable[[Tensor], bool]) -> bool:
        """Whether an index numbers these batches or their rows, and all would pass its limit."""
        index = need.tensor
        if not (need.limit and is_integer(index) and index.dim() and index.numel()):
            return False
        count = index.size(-1)
        for per_batch in (1, self.batch_size):
            collected = self.batches * per_batch
            whole = -(-(self.size or 2**63) * per_batch // self.batch_size)
            added = count - collected
            if 0 <= added <= _MOST_ADDED and count < need.limit < whole + added:
                # Text that is sampled after training passes through every length too.
                sizes = _sizes_at_hand(is_from_a_batch, self.batch_size)
                is_held = not {collected, count}.isdisjoint(sizes)
                return is_held and bool((index.diff() == 1).all())
        return False


def _sizes_at_hand(is_from_a_batch: Callable[[Tensor], bool], batch_size: int) -> Iterator[int]:
    """Of the tensors that the user's code has made from batches, and the lists that it measures."""
    for frame in filter(is_user, job_stack()):
        measured = re.findall(r"\blen\((\w+)\)", describe(frame).code or "")
        for name, value in copy_of_locals(frame).items():
            if isinstance(value, Tensor) and is_dense(value) and is_from_a_batch(value):
                yield from set(value.shape[:2]) - {batch_size}
            elif name in measured and type(value) is list:
                yield len(value)
