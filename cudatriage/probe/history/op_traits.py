"""What kind of thing an op does with its arguments, and running a logged op again."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from ..tensors import Arguments, tensors_in
from ..torch_compat import Op
from .op_log import LoggedOp, Ref, map_refs, refs_in


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Tensor parameters that choose elements and do not supply values.
_CHOOSERS = _names("index indices mask condition repeats offsets lengths offs")
# Elementwise, though torch does not tag them so in every version.
_ELEMENTWISE = _names(
    """to copy clone where masked_fill fill floor_divide remainder fmod rsub gelu silu leaky_relu
    elu hardtanh softplus threshold gelu_backward silu_backward leaky_relu_backward pin_memory
    binary_cross_entropy_backward lift_fresh_copy"""
)
# They read only the shape of `self`, or overwrite all of it.
_IGNORES_SELF = _names(
    "copy fill zero uniform normal random bernoulli exponential geometric cauchy log_normal"
)
# They move elements to places that depend on the values, so other values would move otherwise.
_ORDERS_BY_VALUE = _names(
    """sort topk kthvalue median nanmedian mode unique unique2 unique_dim unique_consecutive max min
    amax amin aminmax cummax cummin nansum"""
)


@dataclass(frozen=True)
class Traits:
    name: str  # as a user would say it
    parameters: tuple[str, ...]
    written: tuple[str, ...]
    unread: frozenset[str]  # tensor parameters whose values play no part
    elementwise: bool
    per_tensor: bool  # a foreach op: many small ops in one
    orders_by_value: bool
    random: bool
    rerunnable: bool  # an op from elsewhere may be a collective, or have other effects
    runs_on_host: bool  # fused attention and cuDNN's ops do not
    changes_no_value: bool  # though its schema says that it writes
    always_views: bool  # unlike `reshape`, which may copy


@functools.cache
def traits(op: Op) -> Traits:
    raw = torch_compat.schema(op).name.partition("::")[2]
    name = raw.strip("_").removeprefix("foreach_")
    name = {"to_copy": "to"}.get(name, name)
    arguments = torch_compat.schema(op).arguments
    written = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    unread = {a.name for a in arguments if a.kwarg_only and a.name in written}
    in_place_fill = name in _IGNORES_SELF and "self" in written
    if in_place_fill or name.endswith("_like") or name.startswith("new_"):
        unread.add("self")
    if (
        "batch_norm" in name
        and "backward" not in name
        and "training" in [a.name for a in arguments]
    ):
        # Updated in place, though the schemas do not say so.
        written += [a.name for a in arguments if a.name.startswith("running_")]
    per_tensor = raw.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_amp_foreach_"))
    elementwise = torch.Tag.pointwise in op.tags or name in _ELEMENTWISE
    return Traits(
        name=name,
        parameters=tuple(a.name for a in arguments),
        written=tuple(dict.fromkeys(written)),
        unread=frozenset(unread),
        elementwise=elementwise or (per_tensor and name not in ("norm", "max", "powsum")),
        per_tensor=per_tensor,
        orders_by_value=name in _ORDERS_BY_VALUE and not elementwise,
        random=torch.Tag.nondeterministic_seeded in op.tags,
        rerunnable=op.namespace == "aten",
        runs_on_host=torch_compat.has_any_kernel(op.name())
        and torch_compat.has_computed_kernel(op.name(), "CPU"),
        changes_no_value=torch.Tag.inplace_view in op.tags or name == "record_stream",
        always_views=op.is_view
        and name != "lift_fresh"
        and op.namespace == "aten"
        and torch_compat.has_any_kernel(op.name())
        and not torch_compat.has_kernel(op.name(), "CompositeImplicitAutograd"),
    )


def outputs_of(op: Op, arguments: dict[str, Any], result: Any) -> list[Tensor]:
    """What a call returned, then what it wrote in place. The order is the same on a rerun."""
    returned = result if isinstance(result, (list, tuple)) else (result,)
    return list(tensors_in((*returned, *map(arguments.get, traits(op).written)), {}))


def chooses(name: str, ref: Ref) -> bool:
    is_class_target = name == "target" and not ref.geometry.dtype.is_floating_point
    return name in _CHOOSERS or is_class_target


def read_inputs(op: Op, arguments: dict[str, Any]) -> list[tuple[str, Ref]]:
    return [(name, ref) for name, ref in refs_in(arguments) if name not in traits(op).unread]


def data_inputs(op: Op, arguments: dict[str, Any]) -> list[Ref]:
    """The tensors that the output's values can come from."""
    return [ref for name, ref in read_inputs(op, arguments) if not chooses(name, ref)]


def overwritten(record: LoggedOp) -> Ref | None:
    """What the op wrote in place, as it was before, where that is one tensor and was kept."""
    written = [ref for name, ref in refs_in(record.arguments) if name in traits(record.op).written]
    return written[0] if len(written) == 1 and not written[0].lost else None


def can_rerun(record: LoggedOp) -> bool:
    intact = record.complete and not any(ref.lost for _, ref in refs_in(record.arguments))
    return intact and traits(record.op).rerunnable and not record.had_stand_in


def rerun(record: LoggedOp, substitutes: dict[Ref, Tensor], *, on_host: bool) -> list[Tensor]:
    """The op's outputs, with some inputs replaced. None of the job's tensors is written.

    Made-up values run `on_host`, where a bad one raises and leaves the device usable.
    """
    written = traits(record.op).written
    dtypes = {tensor.dtype for tensor in substitutes.values()}

    def tensor_for(name: str, ref: Ref) -> Tensor:
        tensor = substitutes[ref] if ref in substitutes else ref.tensor()
        if on_host and name in traits(record.op).unread and len(dtypes) == 1:
            tensor = tensor.to(next(iter(dtypes)))
        tensor = tensor.cpu() if on_host else tensor
        return tensor.clone() if name in written else tensor

    arguments = {
        name: map_refs(functools.partial(tensor_for, name), value)
        for name, value in record.arguments.items()
        if not (on_host and name in ("dtype", "device"))
    }
    args, kwargs = as_call(record.op, arguments)
    return outputs_of(record.op, arguments, record.op(*args, **kwargs))


def as_call(op: Op, arguments: dict[str, Any]) -> Arguments:
    """Split named arguments into those to give by position and those to give by name."""
    # `self` cannot be a keyword of a method call, and what comes before it must follow suit.
    names = traits(op).parameters
    positional = names[: names.index("self") + 1] if "self" in names else ()
    keywords = {name: value for name, value in arguments.items() if name not in positional}
    return tuple(arguments[name] for name in positional), keywords
