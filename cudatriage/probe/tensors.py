"""Small questions about a tensor, and the finding of tensors in arguments and batches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable, Dict, Tuple, Union

import torch
from torch import Tensor

from . import torch_compat
from .protocol.pinpoint import Number, as_number

Index = Tuple[int, ...]
Path = Tuple[Union[str, int], ...]
Arguments = Tuple[Tuple[Any, ...], Dict[str, Any]]

FINITE, INFINITE, NAN = range(3)
_CAN_ASK_DISPATCHER = torch_compat.VERSION >= (2, 1)


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors among an op's arguments, which nest no deeper than a list.

    This runs for each checked or traced op, where torch's `tree_flatten` would be far slower.
    """
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from (item for item in value if isinstance(item, Tensor))


def map_arguments(
    change: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """Apply `change` to each of an op's arguments, and to the items of those that are lists."""

    def apply(value: Any) -> Any:
        is_list = isinstance(value, (list, tuple))
        return [change(item) for item in value] if is_list else change(value)

    return tuple(map(apply, args)), {name: apply(value) for name, value in kwargs.items()}


def is_plain(tensor: Tensor) -> bool:
    """False for tensors that wrap others or hold no data: fake, nested, vmapped, sharded."""
    is_subclass = type(tensor) not in (Tensor, torch.nn.Parameter)
    if not _CAN_ASK_DISPATCHER:  # in an old torch, only its own subclasses are like that
        return not (tensor.is_meta or (is_subclass and type(tensor).__module__[:6] == "torch."))
    if tensor.is_meta or tensor.is_nested:
        return False
    if is_subclass and torch_compat.keys_of(tensor).has(torch_compat.DispatchKey.Python):
        return False
    return not (torch_compat.is_functorch_wrapper(tensor) or torch_compat.is_functional(tensor))


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized and is_plain(tensor)


def size_in_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().as_subclass(Tensor).cpu()


def unravel(flat: int, shape: Sequence[int]) -> Index:
    index = []
    for size in reversed(shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))


def first_true(mask: Tensor) -> Index:
    return unravel(int(mask.reshape(-1).to(torch.uint8).argmax()), mask.shape)


def whole_storage(tensor: Tensor) -> Tensor:
    """All of the memory that `tensor` is a view of, flat."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((size,), (1,), 0)


def equal(left: Tensor, right: Tensor) -> bool:
    """The same values once `left` is cast to the dtype of `right`. NaN equals NaN."""
    if left.shape != right.shape:
        return False
    right = on_host(right)
    left = on_host(left).to(right.dtype)
    return left.equal(right) or bool(((left == right) | (left.isnan() & right.isnan())).all())


def severity(value: float) -> int:
    return FINITE if math.isfinite(value) else NAN if math.isnan(value) else INFINITE


def worst(tensor: Tensor) -> int:
    """The severity of the worst element."""
    if not tensor.is_floating_point() or tensor.element_size() == 1 or not tensor.numel():
        return FINITE
    return max(severity(float(end)) for end in torch.aminmax(tensor.detach()))


def non_finite(tensor: Tensor) -> Tensor:
    """Marks the NaNs or, where there are none, the infinities."""
    return tensor.isnan() if worst(tensor) == NAN else tensor.isinf()


def number(value: Any) -> Number:
    """A value as JSON can hold it, without the noise of widening a float32."""
    if not isinstance(value, float):
        return int(value)
    if not math.isfinite(value):
        return as_number(value)
    single = torch.tensor([value, 0.0], dtype=torch.float32, device="cpu")
    if float(single[0]) == value:
        for digits in range(1, 10):
            single[1] = short = float(f"{value:.{digits}g}")
            if single[0] == single[1]:
                return short
    return value


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "")


def leaves(value: Any, depth: int = 4, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """The dense tensors inside nested containers and plain objects, each with its path."""
    if isinstance(value, Tensor):
        if is_dense(value):
            yield path, value
    elif depth:
        for key, child in _children(value):
            yield from leaves(child, depth - 1, (*path, key))


def _children(value: Any) -> list[tuple[Any, Any]]:
    most = 256
    if isinstance(value, (list, tuple)):
        return list(zip(range(most), value))
    # A batch class, such as a graph, which moves to a device and is indexed by name.
    if all(hasattr(type(value), name) for name in ("to_dict", "to", "__getitem__")):
        value = value.to_dict()
    if not isinstance(value, Mapping):
        opaque = callable(value) or isinstance(value, type(math))
        value = {} if opaque else getattr(value, "__dict__", {})
    # An optimizer's state has tensors as keys, and printing one would read all of its values.
    items = zip(range(most), value.items())
    return [(at if isinstance(key, Tensor) else str(key), child) for at, (key, child) in items]
