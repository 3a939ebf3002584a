"""The table of checks: each op whose CUDA kernel can trip over its data, and the kernel's rule.

A rule yields nothing for input that torch rejects on the host, such as a wrong dtype: torch's
own error is the clearer one there.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Iterator

import torch
from torch import Tensor

from .. import torch_compat
from .requirement import Requirement, Rule

Requirements = Iterator[Requirement]
MASK_DTYPES = (torch.bool, torch.uint8)
_SCALE_BLOCKS = {  # by the dtypes of the data and of its scales, which an older torch lacks
    ("torch.float8_e4m3fn", "torch.float8_e8m0fnu"): 32,
    ("torch.float4_e2m1fn_x2", "torch.float8_e4m3fn"): 16,
}


@dataclass(frozen=True)
class Check:
    rule: Rule
    ops: tuple[str, ...]  # as "namespace::name" for all overloads, or "namespace::name.overload"
    public: str | None = None  # the name that users call, where it differs
    host_checks_too: bool = False  # on the CPU, torch refuses all that the rule does, harmlessly


class ArgumentNames:
    """Names a call's arguments as the op's schema does, which is how a rule reads them."""

    def __init__(self, schema: Any) -> None:
        self._names = [each.name for each in schema.arguments]
        self._defaults = {
            p.name: p.default_value for p in schema.arguments if p.has_default_value()
        }

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SimpleNamespace:
        return SimpleNamespace(**{**self._defaults, **dict(zip(self._names, args)), **kwargs})


def _aten(rule: Rule, names: str, public: str | None = None, *, host_too: bool = False) -> Check:
    return Check(rule, tuple(f"aten::{name}" for name in names.split()), public, host_too)


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.size(dim) if tensor.dim() else 1


def _beside(tensor: Tensor, small: Tensor) -> Tensor:
    # A blocking copy to the device would be a second wait. One from it must block to be right.
    return small.to(tensor.device, non_blocking=small.is_cpu)


def _indices(argument: str, tensor: Tensor, limit: int, family: str, **how: Any) -> Requirements:
    if tensor.dtype in (torch.int64, torch.int32, torch.uint8):
        yield Requirement.index(argument, tensor, limit, family, **how)


def _offsets(argument: str, offsets: Tensor, end: int) -> Requirement:
    previous = torch.cat([torch.zeros_like(offsets[..., :1]), offsets[..., :-1]], dim=-1)
    bad = (offsets < previous) | (offsets > end)
    needs = f"offsets that never decrease, from 0 to at most {end}"
    return Requirement(argument, offsets, bad, needs, "size-mismatch", 0, end)


def _class_target(a: Any) -> Requirements:
    classes = a.self.size(1 if a.self.dim() > 1 else 0)
    ignored = getattr(a, "ignore_index", None)
    yield from _indices("target", a.target, classes, "class-target", ignored=ignored)


def _label_list(a: Any) -> Requirements:
    for labels in _indices("target", a.target, _size(a.self, -1), "class-target"):
        is_listed = (a.target < 0).cumsum(-1) == 0  # the first negative ends the list
        yield labels.marking(labels.bad & is_listed)


def _ctc_targets(a: Any) -> Requirements:
    lengths = _beside(a.targets, torch.as_tensor(a.target_lengths))
    used = lengths.reshape(-1, 1) if a.targets.dim() == 2 else lengths.sum()
    for labels in _indices("targets", a.targets, a.log_probs.size(-1), "class-target"):
        is_used = torch.arange(a.targets.size(-1), device=a.targets.device) < used
        yield labels.marking(labels.bad & is_used)


def _one_hot(a: Any) -> Requirements:
    if a.num_classes != -1:
        yield from _indices("tensor", a.self, a.num_classes, "gather-scatter")
    elif a.self.dtype is torch.int64:
        yield Requirement.between("tensor", a.self, 0, family="gather-scatter")


def _binary_cross_entropy(a: Any) -> Requirements:
    yield Requirement.between("input", a.self, 0, 1, "bce-input")
    if torch_compat.VERSION >= (2, 1):  # before that CUDA takes any target, and jobs rely on it
        yield Requirement.between("target", a.target, 0, 1, "bce-target")


def _embedding(a: Any) -> Requirements:
    if a.weight.dim() == 2 and a.weight.size(1):
        yield from _indices("input", a.indices, a.weight.size(0), "index-select")


def _embedding_backward(a: Any) -> Requirements:
    yield from _indices("input", a.indices, a.num_weights, "index-select")


def _embedding_renorm(a: Any) -> Requirements:
    yield from _indices("input", a.indices, a.self.size(0), "index-select", wraps=True)


def _embedding_bag(a: Any) -> Requirements:
    yield from _embedding(a)
    starts = a.offsets[:-1] if a.include_last_offset else a.offsets
    yield _offsets("offsets", starts, a.indices.numel())


def _along_dim(a: Any, *, wraps: bool = False, family: str = "index-select") -> Requirements:
    if a.self.is_sparse or a.self.numel():
        yield from _indices("index", a.index, _size(a.self, a.dim), family, wraps=wraps)


def _index_select(a: Any) -> Requirements:
    return _along_dim(a, wraps=a.self.is_sparse)


def _index_copy(a: Any) -> Requirements:
    return _along_dim(a, family="tensor-index")


def _index_fill(a: Any) -> Requirements:
    return _along_dim(a, wraps=True, family="tensor-index")


def _gather_scatter(a: Any) -> Requirements:
    sizes = [tensor.shape or (1,) for tensor in (a.index, a.self)]
    fits = len(sizes[0]) == len(sizes[1]) and all(
        mine <= its or dim == a.dim % len(sizes[0]) for dim, (mine, its) in enumerate(zip(*sizes))
    )
    source = getattr(a, "src", None)
    if isinstance(source, Tensor):
        fits &= source.dtype is a.self.dtype and len(source.shape or (1,)) == len(sizes[0])
        fits &= all(mine <= its for mine, its in zip(sizes[0], source.shape))
    if fits and _takes_output(a, a.self.dtype):
        yield from _indices("index", a.index, _size(a.self, a.dim), "gather-scatter")


def _takes_output(a: Any, dtype: torch.dtype) -> bool:
    out = getattr(a, "out", None)
    return out is None or out.dtype is dtype


def _subscript(a: Any) -> Requirements:
    given = [index for index in a.indices if index is not None]
    if not a.self.numel() or not all(index.numel() for index in given):
        return  # the indices broadcast to nothing, so none is read
    dim = 0
    for index in a.indices:
        if index is not None and index.dtype in MASK_DTYPES:
            dim += index.dim()
            continue
        if index is not None and dim < a.self.dim():
            for found in _indices("indices", index, a.self.size(dim), "tensor-index", wraps=True):
                for mask in (other for other in given if other.dtype in MASK_DTYPES):
                    found = found.marking(found.bad & _beside(index, mask.any().bool()))
                yield found
        dim += 1


def _flat_index(a: Any) -> Requirements:
    if a.self.numel():
        yield from _indices("index", a.index, a.self.numel(), "tensor-index", wraps=True)


def _unpool(a: Any) -> Requirements:
    yield from _indices("indices", a.indices, math.prod(a.output_size), "tensor-index")


def _multinomial(a: Any) -> Requirements:
    if a.self.dim() not in (1, 2) or not a.self.is_floating_point():
        return
    most = math.inf if a.replacement else a.self.size(-1)
    if not 0 < a.num_samples <= most or not _takes_output(a, torch.int64):
        return
    weights = Requirement.between("input", a.self, 0, family="probability")
    yield weights.marking(weights.bad | a.self.isinf(), needs="finite weights of 0 or more")
    empty_rows = (a.self == 0).all(-1, keepdim=True).expand_as(a.self)
    needs = "a weight above 0 in every row"
    yield Requirement("input", a.self, empty_rows, needs, "probability", stand_in=1)


def _bernoulli(a: Any) -> Requirements:
    argument, chances = ("p", a.p) if hasattr(a, "p") else ("input", a.self)
    if isinstance(chances, Tensor):
        yield Requirement.between(argument, chances, 0, 1, "probability")


def _poisson(a: Any) -> Requirements:
    yield Requirement.between("input", a.self, 0, family="probability")


def _normal(a: Any) -> Requirements:
    yield Requirement.between("std", a.std, 0, family="probability")


def _masked_scatter(a: Any) -> Requirements:
    if a.mask.numel():
        cells = math.prod(max(pair) if min(pair) else 0 for pair in _aligned(a.self, a.mask))
        slots, values = a.mask.sum() * (cells // a.mask.numel()), a.source.numel()
        needs = f"at most {values}, the number of elements in source"
        yield Requirement(
            "mask", a.mask, slots > values, needs, "size-mismatch", high=values, total=slots
        )


def _aligned(left: Tensor, right: Tensor) -> Iterator[tuple[int, ...]]:
    """Pairs of sizes, as broadcasting lines them up."""
    dims = max(left.dim(), right.dim())
    return zip(*((1,) * (dims - tensor.dim()) + tuple(tensor.shape) for tensor in (left, right)))


def _repeat_interleave(a: Any) -> Requirements:
    if a.output_size is not None and a.repeats.numel():
        yield Requirement("repeats", a.repeats, a.repeats < 0, "0 or more", "size-mismatch", 0)
        total, size = a.repeats.sum(), a.output_size
        needs = f"exactly {size}, its output_size"
        yield Requirement(
            "repeats", a.repeats, total != size, needs, "size-mismatch", size, size, total=total
        )


def _segment_reduce(a: Any) -> Requirements:
    if a.offsets is not None:
        yield _offsets("offsets", a.offsets, a.data.size(a.axis))
    elif a.lengths is not None and a.unsafe:
        yield Requirement("lengths", a.lengths, a.lengths < 0, "0 or more", "size-mismatch", 0)


def _grouped_mm(a: Any) -> Requirements:
    if a.offs is not None:
        # The offsets split the 2-D operand, or the shared dimension where both are 2-D.
        end = a.self.size(0) if a.mat2.dim() == 3 else a.mat2.size(1 if a.self.dim() == 3 else 0)
        yield _offsets("offs", a.offs, end)
        is_cutlass = _runs_cutlass(a.self)
        step = _group_alignment(a.self, a.mat2) if is_cutlass else _scale_block(a)
        if step > 1:
            bad = a.offs % step != 0
            if is_cutlass:
                bad[-1:].zero_()  # no group starts at the last offset
            yield Requirement("offs", a.offs, bad, f"multiples of {step}", "size-mismatch")


def _scale_block(a: Any) -> int:
    """How many elements share a scale: 32 in mxfp8, and 16 in nvfp4. No group may split them."""
    scales = getattr(a, "scale_a", None)
    scales = scales[0] if isinstance(scales, (list, tuple)) and scales else scales
    if not isinstance(scales, Tensor) or (a.self.dim(), a.mat2.dim()) != (2, 2):
        return 1
    formats = (str(a.self.dtype), str(scales.dtype))
    return _SCALE_BLOCKS.get(formats, 1)


def _runs_cutlass(left: Tensor) -> bool:
    """Other GPUs, and other dtypes, get a kernel that takes groups of any size."""
    if not left.is_cuda or torch.version.hip:
        return False
    major = torch.cuda.get_device_capability(left.device)[0]
    return major in (9, 10) if left.dtype is torch.bfloat16 else (major, left.itemsize) == (9, 1)


def _group_alignment(left: Tensor, right: Tensor) -> int:
    """Each group must start at a multiple of 16 bytes, where groups split a contiguous row."""
    by_rows = left.stride(-1) == 1, right.stride(-1) == 1
    if right.dim() == 3:
        return 1 if by_rows[0] else 16 // left.itemsize
    if left.dim() == 3:  # the output's rows are split too, and it has 2 bytes an element
        return 16 // right.itemsize if by_rows[1] else 8
    return 16 // left.itemsize if by_rows != (False, True) else 1


def _compressed_indices(a: Any) -> Requirements:
    plain, compressed = ("col", "crow") if a.is_crow else ("row", "ccol")
    for found in _indices(f"{plain}_indices", a.plain_idx, a.dim, "other-assert"):
        # The op only validates it, so the tensor would keep the bad index despite a stand-in.
        yield found.marking(None, stand_in=None)
    offsets = _offsets(f"{compressed}_indices", a.compressed_idx, a.nnz)
    bad = offsets.bad.clone()
    bad[..., :1] |= a.compressed_idx[..., :1] != 0
    bad[..., -1:] |= a.compressed_idx[..., -1:] != a.nnz
    needs = f"offsets that never decrease, from exactly 0 to exactly {a.nnz}"
    yield offsets.marking(bad, needs=needs)
    if a.nnz > 1 and a.plain_idx.size(-1) == a.nnz:
        places = torch.arange(a.nnz, device=a.plain_idx.device).expand_as(a.plain_idx).contiguous()
        rows = torch.searchsorted(a.compressed_idx.long().contiguous(), places, right=True)
        bad = torch.zeros_like(a.plain_idx, dtype=torch.bool)
        bad[..., 1:] = (rows.diff() == 0) & (a.plain_idx.diff() <= 0)
        needs = f"indices that rise within each {'row' if a.is_crow else 'column'}"
        yield Requirement(f"{plain}_indices", a.plain_idx, bad, needs)


def _assertion(a: Any) -> Requirements:
    message = getattr(a, "assert_msg", "")
    needs = f"a true value ({message})" if message else "a true value"
    yield Requirement("tensor", a.self, a.self == 0, needs)


CHECKS = (
    _aten(_class_target, "cross_entropy_loss", "cross_entropy", host_too=True),
    _aten(_class_target, "nll_loss_nd", "nll_loss", host_too=True),
    _aten(_class_target, "nll_loss_forward nll_loss2d_forward", "nll_loss"),
    _aten(_class_target, "multi_margin_loss"),
    # These two kernels assert nothing: they read outside the tensor.
    _aten(_label_list, "multilabel_margin_loss_forward", "multilabel_margin_loss"),
    _aten(_ctc_targets, "ctc_loss"),
    _aten(_one_hot, "one_hot"),
    _aten(_binary_cross_entropy, "binary_cross_entropy"),
    _aten(_embedding, "embedding.default", host_too=True),
    _aten(_embedding, "embedding.out"),
    _aten(_embedding_renorm, "embedding_renorm_", "embedding"),
    _aten(_embedding_bag, "embedding_bag"),
    _aten(_index_select, "index_select"),
    _aten(_along_dim, "index_add index_add_ index_reduce index_reduce_"),
    _aten(_index_copy, "index_copy index_copy_"),
    _aten(_index_fill, "index_fill index_fill_"),
    _aten(_gather_scatter, "gather scatter scatter_ scatter_add scatter_add_"),
    _aten(_gather_scatter, "scatter_reduce scatter_reduce_"),
    _aten(_subscript, "index.Tensor", "__getitem__", host_too=True),
    _aten(_subscript, "index.Tensor_out", "__getitem__"),
    _aten(_subscript, "index_put index_put_ _index_put_impl_", "index_put"),
    _aten(_flat_index, "take put put_"),
    _aten(_unpool, "max_unpool2d max_unpool3d"),
    _aten(_multinomial, "multinomial"),
    _aten(_bernoulli, "bernoulli bernoulli_.Tensor"),
    _aten(_poisson, "poisson"),
    _aten(_normal, "normal.Tensor_Tensor normal.Tensor_Tensor_out"),
    _aten(_normal, "normal.float_Tensor normal.float_Tensor_out"),
    _aten(_masked_scatter, "masked_scatter masked_scatter_"),
    _aten(_repeat_interleave, "repeat_interleave.Tensor"),
    _aten(_segment_reduce, "segment_reduce"),
    _aten(_grouped_mm, "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2"),
    _aten(_compressed_indices, "_validate_compressed_sparse_indices", "sparse_compressed_tensor"),
    _aten(_assertion, "_assert_async"),
)

# Autograd saved the bad index before it was replaced, so `--keep-going` must replace it again.
BACKWARD_CHECKS = (
    _aten(_embedding_backward, "embedding_backward", "embedding"),
    _aten(_class_target, "multi_margin_loss_backward", "multi_margin_loss"),
    _aten(_label_list, "multilabel_margin_loss_backward", "multilabel_margin_loss"),
)
