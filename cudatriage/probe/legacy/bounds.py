"""The ops that are checked on an old torch, and the range that each needs its values in.

A rule takes the op's own arguments. It gives nothing for input that torch rejects by its type.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, List

import torch
from torch import Tensor

from .. import torch_compat
from ..protocol.pinpoint import Family

# Before this, CUDA takes any target, and some jobs rely on that.
_BCE_CHECKS_TARGETS = torch_compat.VERSION >= (2, 1)


@dataclass(frozen=True)
class Bounds:
    """`tensor` must lie from 0 to `high`, both included."""

    family: Family
    argument: str
    tensor: Tensor
    high: int
    limit: int | None = None  # for an index, the size that it must stay below
    ignored: int | None = None

    def bad_in(self, values: Tensor) -> Tensor:
        if self.limit is not None:
            values = values.long()  # a narrow dtype would wrap the bounds
        good = (values >= 0) & (values <= self.high)
        return ~(good if self.ignored is None else good | (values == self.ignored))


BoundsRule = Callable[..., List[Bounds]]


def _below(
    family: Family, argument: str, tensor: Tensor, limit: int, ignored: int | None = None
) -> list[Bounds]:
    is_index = tensor.dtype in (torch.int64, torch.int32, torch.uint8) and limit > 0
    return [Bounds(family, argument, tensor, limit - 1, limit, ignored)] * is_index


def _labels(
    input: Tensor,
    target: Tensor,
    weight: object = None,
    reduction: object = None,
    ignore_index: int = -100,
    label_smoothing: object = None,
) -> list[Bounds]:
    classes = input.size(1 if input.dim() > 1 else 0)
    return _below("class-target", "target", target, classes, ignore_index)


def _margin_labels(input: Tensor, target: Tensor, *others: Any) -> list[Bounds]:
    return _below("class-target", "target", target, input.size(-1))


def _probabilities(input: Tensor, target: Tensor, *others: Any) -> list[Bounds]:
    targets = [Bounds("bce-target", "target", target, 1)] * _BCE_CHECKS_TARGETS
    return [Bounds("bce-input", "input", input, 1), *targets]


def _table_rows(weight: Tensor, indices: Tensor, *others: Any, **options: Any) -> list[Bounds]:
    return _below("index-select", "input", indices, weight.size(0))


def _selected(input: Tensor, dim: int, index: Tensor, **options: Any) -> list[Bounds]:
    if input.is_sparse or not input.numel():
        return []
    return _below("index-select", "index", index, input.size(dim) if input.dim() else 1)


def _gathered(input: Tensor, dim: int, index: Tensor, *others: Any, **options: Any) -> list[Bounds]:
    return _below("gather-scatter", "index", index, input.size(dim) if input.dim() else 1)


def _hot_classes(tensor: Tensor, num_classes: int = -1) -> list[Bounds]:
    return _below("gather-scatter", "tensor", tensor, num_classes)


# The native functions are wrapped, and not those of torch.nn.functional, which a job may import by
# name. Indexing is left out: a wrapped `Tensor.__getitem__` breaks `torch.tensor([t[0], t[1]])`.
RULES: tuple[tuple[Any, str, BoundsRule], ...] = (
    (torch_compat.native_nn, "nll_loss nll_loss2d nll_loss_nd cross_entropy_loss", _labels),
    (torch_compat.native_nn, "multi_margin_loss", _margin_labels),
    (torch_compat.native_nn, "binary_cross_entropy", _probabilities),
    (torch.nn.functional, "one_hot", _hot_classes),
    (torch, "embedding embedding_bag embedding_renorm_", _table_rows),
    (torch, "index_select", _selected),
    (Tensor, "index_select", _selected),
    (torch, "gather scatter scatter_add", _gathered),
    (Tensor, "gather scatter scatter_ scatter_add scatter_add_", _gathered),
)
