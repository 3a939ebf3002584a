"""Small summaries of a bad tensor, for the report to draw and the diagnosis to reason from."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..protocol.pinpoint import Bin, Number, Picture, as_number
from ..protocol.records import Measurements
from ..tensors import Index, number

STRIP_CELLS = 64
MAP_SIDE = 32
MASK_SIDE = 64
MOST_OBLONG = 8  # a plane that is longer than this many widths is a list, and no image
BINS = 24


def picture(name: str, values: Tensor, bad: Tensor, index: Index) -> Picture:
    """The whole plane of a batch of images, or else a window around the first bad element."""
    shape = values.shape
    if values.dim() >= 3 and max(shape[-2:]) <= MOST_OBLONG * min(shape[-2:]):
        lead = index[:-2]
        return _scaled(f"{name}[{', '.join(map(str, lead))}]", values[lead], bad[lead])
    sides = (STRIP_CELLS,) if values.dim() == 1 else (MAP_SIDE, MAP_SIDE)[: values.dim()]
    lead = index[: values.dim() - len(sides)]
    windows = [
        _around(at, size, side)
        for at, size, side in zip(index[len(lead) :], shape[len(lead) :], sides)
    ]
    window: Any = (*lead, *windows)
    cells, marks = (torch.atleast_2d(each[window]) for each in (values, bad))
    spans = [*map(str, lead), *(f"{window.start}:{window.stop}" for window in windows)]
    top, left = [0, 0, *(window.start for window in windows)][-2:]
    return Picture(
        f"{name}[{', '.join(spans)}]" if spans else name,
        tuple(tuple(map(_short, row)) for row in cells.tolist()),
        tuple(map(tuple, marks.nonzero().tolist())),
        (top, left),
    )


def _scaled(caption: str, values: Tensor, bad: Tensor) -> Picture:
    """Keep one element of each square: a bad one if it has any, so that no speck is lost."""
    stride = -(-max(values.shape) // MASK_SIDE)
    # Pooling gives the place of each square's first maximum.
    marks, places = torch.nn.functional.max_pool2d_with_indices(
        bad[None].float(), (stride, stride), ceil_mode=True
    )
    return Picture(
        caption,
        tuple(tuple(map(_short, row)) for row in values.flatten()[places[0]].tolist()),
        tuple(map(tuple, marks[0].nonzero().tolist())),
        stride=stride,
    )


def _around(at: int, size: int, side: int) -> slice:
    start = max(0, min(at - side // 2, size - side))
    return slice(start, min(size, start + side))


def _short(value: Any) -> Number:
    return number(float(f"{value:.4g}") if isinstance(value, float) else value)


def histogram(values: Tensor, bad: Tensor) -> list[Bin]:
    """Good and bad values never share a bin."""
    values = values.double() if values.is_floating_point() else values.long()
    bins = _bins(values[~bad & values.isfinite()], False, BINS)
    bins += _bins(values[bad & values.isfinite()], True, BINS // 2)
    bins.sort(key=lambda each: float(each.low))
    for value in (-torch.inf, torch.inf, torch.nan):
        found = values.isnan() if value is torch.nan else values == value
        if found.any():
            marked = bool(bad[found].any())
            bins.append(Bin(as_number(value), as_number(value), int(found.sum()), marked))
    return bins


def _bins(values: Tensor, bad: bool, most: int) -> list[Bin]:
    kinds, counts = values.unique(return_counts=True)
    slots = torch.arange(len(kinds), device="cpu")
    if len(kinds) > most:
        spread = kinds.double() - kinds[0]
        slots = (spread / spread[-1] * most).nan_to_num().long().clamp(max=most - 1)
    members = [slots == slot for slot in slots.unique().tolist()]
    return [
        Bin(number(kinds[at][0].item()), number(kinds[at][-1].item()), int(counts[at].sum()), bad)
        for at in members
    ]


def measure(facts: Measurements, values: Tensor, bad: Tensor, index: Index) -> None:
    wrong = values[bad & values.isfinite()].double().unique()
    finite = values[values.isfinite()].double().unique()
    facts.distinct, facts.distinct_bad = len(finite), len(wrong)
    if len(wrong):
        facts.bad_max = float(number(wrong[-1].item()))
    if len(finite):
        facts.min, facts.max = (float(number(finite[end].item())) for end in (0, -1))
    if not values.is_floating_point():
        facts.consecutive = any(_counts_up(values, index, dim) for dim in range(values.dim()))


def _counts_up(values: Tensor, index: Index, dim: int) -> bool:
    """The bad element continues a run such as 45, 46, 47, 48, as positions do."""
    run = 4
    line = values.movedim(dim, -1)[index[:dim] + index[dim + 1 :]].long()
    near = line[max(0, index[dim] - run) : index[dim] + run + 1]
    steps = near[1:] - near[:-1]  # torch 1.7 has no `diff`
    return len(steps) >= run and bool((steps == 1).all())
