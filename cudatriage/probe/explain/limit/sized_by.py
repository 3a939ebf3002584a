"""Finds the weight that gave a tensor one of its sizes, such as the head behind some logits."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ...history.constructions import Construction, constructions
from ...history.op_log import OpLog, Ref, Version, refs_in
from ...history.op_traits import traits
from ...tensors import is_dense

# The argument whose columns or filters become the features of the result.
_WEIGHT_ARGUMENTS = {"addmm": "mat2", "mm": "mat2", "bmm": "mat2", "convolution": "weight"}
_WEIGHT_SLOTS = {"AddmmBackward0": 2, "MmBackward0": 1, "ConvolutionBackward0": 1}
MOST_VISITS = 300


class WeightSize(NamedTuple):
    built: Construction
    dim: int


def sized_by(tensor: Tensor, size: int, log: OpLog | None, dim: int | None) -> WeightSize | None:
    """`dim` is the dimension that has the size, where the op fixes that."""
    if not is_dense(tensor) or size not in tensor.shape:
        return None
    if dim is None and tensor.shape.count(size) > 1:
        return None
    if found := _weight_in(tensor.untyped_storage(), size, dim):
        return found
    found = _through_log(log.ref(tensor), size, dim is not None, set()) if log else None
    return found or (_through_autograd(tensor.grad_fn, size) if dim is not None else None)


def _weight_in(storage: Any, size: int, likely_dim: int | None) -> WeightSize | None:
    """The first weight to be built in this memory. Tied weights share theirs."""
    for weight, built in constructions.weights() if storage is not None else ():
        if is_dense(weight) and weight.untyped_storage().data_ptr() == storage.data_ptr() != 0:
            dims = [dim for dim, each in enumerate(built.shape) if each == size]
            if len(dims) == 1 or likely_dim in dims:
                return WeightSize(built, dims[0] if len(dims) == 1 else likely_dim or 0)
    return None


def _through_log(
    ref: Ref, size: int, is_features: bool, seen: set[Version], weight_dim: int | None = None
) -> WeightSize | None:
    """Walk back through the ops that kept the size, to the one layer that made it.

    `weight_dim` is set once that layer is passed, and only its weight's casts are left.
    """
    writer = ref.version.writer() if ref.version.writer else None
    if writer is None or ref.version.weight:
        return _weight_in(ref.contents.storage, size, weight_dim)
    if ref.version in seen or len(seen) > MOST_VISITS:
        return None
    seen.add(ref.version)
    name = traits(writer.op).name
    if name not in _WEIGHT_ARGUMENTS:
        counts = ((each, each.geometry.shape.count(size)) for _, each in refs_in(writer.arguments))
        alike = (each for each, count in counts if count == 1 or (count and is_features))
        found = (_through_log(each, size, is_features, seen, weight_dim) for each in alike)
        return next(filter(None, found), None)
    weight = writer.arguments[_WEIGHT_ARGUMENTS[name]]
    if weight_dim is not None or not isinstance(weight, Ref):
        return None
    if name == "convolution":
        dim = weight_dim = int(writer.arguments["transposed"])
    else:  # a Linear's weight is given transposed
        dim, weight_dim = -1, int(weight.geometry.stride[-1] == 1)
    if weight.geometry.shape[dim] != size:
        return None
    return _through_log(weight, size, True, seen, weight_dim)


def _through_autograd(node: Any, size: int) -> WeightSize | None:
    """In a step that was not traced, find the nearest layer, if it has that many outputs."""
    for _ in range(MOST_VISITS):
        inputs = [each for each, _ in getattr(node, "next_functions", ())]
        if not inputs or node.name() in _WEIGHT_SLOTS:
            break
        node = next(filter(None, inputs), None)
    node = inputs[_WEIGHT_SLOTS[node.name()]] if inputs and node.name() in _WEIGHT_SLOTS else None
    while node is not None and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    weight = getattr(node, "variable", None)
    if weight is None or not is_dense(weight) or weight.shape[:1] != (size,):
        return None
    return _weight_in(weight.untyped_storage(), size, 0)
