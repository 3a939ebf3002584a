"""The sample that makes a batch longer than a table of positions."""

from __future__ import annotations

from ..explain import batch_layout
from ..history.batches import Batch


def too_long(batch: Batch, limit: int) -> tuple[int, int] | None:
    """The longest sample and its length. None where all are too long, or several are as long.

    Each sample is collated alone, so that no other pads it.
    """
    lengths = {}
    for index in batch.indices or ():
        fields = batch_layout.alone(batch, batch.sample(index))
        masks = [int(t.sum(-1).max()) for path, t in fields.items() if "attention_mask" in path]
        rows = (t for t in fields.values() if t.dim() == 2 and not t.is_floating_point())
        lengths[index] = max(masks or [max(each.shape) for each in rows], default=0)
    longest = max(lengths.values(), default=0)
    holders = [index for index, length in lengths.items() if length == longest]
    some_fit = len(lengths) == 1 or min(lengths.values()) <= limit
    return (holders[0], longest) if longest > limit and len(holders) == 1 and some_fit else None
