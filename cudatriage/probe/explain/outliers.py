"""Finds the huge but finite value that set off what looks like divergence.

One price of 30,000 among prices below 5 gives a gradient that throws the weights far off. The loss
then climbs for a few steps, as it would with too high a learning rate, and only the batch of the
step where it first leapt tells the two apart.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from ..history.batches import Batch
from ..history.field_ranges import field_kind, field_name
from ..protocol.late_nan import Outlier
from ..tensors import Path, number

FAR = 20  # times the largest value in the same field of every other batch
FEWEST_OTHERS = 5


def outlier_in(suspects: Sequence[Batch], others: Sequence[Batch], step: int) -> Outlier | None:
    """The furthest such value in the batches of that step. `others` are from the same loader."""
    sizes = collections.defaultdict[Path, list[float]](list)
    for field, values in (pair for batch in others for pair in batch.kept()):
        is_plain_float = values.is_floating_point() and values.element_size() > 1  # not float8
        if values.is_cpu and is_plain_float and values.numel():
            sizes[field_kind(field.path)].append(float(values.abs().max()))
    found = []
    for batch in suspects:
        for field, values in batch.kept():
            known = sizes[field_kind(field.path)]
            if len(known) < FEWEST_OTHERS or not (values.is_cpu and values.numel()):
                continue
            value, usual = values.flatten()[values.abs().argmax()].item(), max(known)
            if not (math.isfinite(value) and abs(value) > FAR * usual > 0):
                continue
            rows = (values.abs() > FAR * usual).reshape(*values.shape[:1], -1).any(-1).nonzero()
            is_one = len(rows) == 1 and values.shape[:1] == (len(batch.indices or ()),)
            sample = batch.indices[int(rows)] if is_one and batch.indices else None
            found.append(Outlier(step, field_name(field.path), float(number(value)), usual, sample))
    return max(found, key=lambda each: abs(each.value) / each.usual, default=None)
