"""Hollow tensors, which have a true shape and no memory, and the ops that are run on them.

A hollow tensor lies on a mapping that is never written, so it costs nothing and reads as zeros. It
is an ordinary CPU tensor, and the job cannot tell. With a hollow `weight`:

    hidden = F.embedding(ids, weight)   # `ids` is checked as usual; `hidden` is hollow
    best = hidden.argmax(-1)            # really computed, from the zeros
    rows = (best > 0).nonzero()         # likewise, so even its shape means nothing

All three results are *made up*, and so is whatever is computed from them or written with them.
Nothing may be concluded from a made-up value. Small results and integers are still computed, as a
job goes further on a softmax that sums to 1, or on a stop flag that comes true in the end.
"""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_compat
from ..checks.checker import OpChecker
from ..cpu_fallback.placement import StorageSet
from ..history.op_traits import traits
from ..tensors import Arguments, is_dense, tensors_in
from ..thread_state import state
from ..torch_compat import Op

# The most elements, in and out, with which an op is really computed.
MOST_FOR_FLOATS, MOST_FOR_INTEGERS = 2**14, 2**22
# Without MAP_NORESERVE, Linux refuses to fork a process that has mapped more than it has memory.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_MAPPING = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE | _NO_RESERVE}
_SHARE_IN_PLACE = ("c10d::allreduce_", "c10d::broadcast_")
_KEEP_THEIR_SHAPE = ("index_add", "index_put", "index_copy", "scatter", "masked_scatter")

made_up_values, made_up_shapes = StorageSet(), StorageSet()


class _Form(NamedTuple):
    """All that a hollow tensor has."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> _Form:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def hollow(shape: Any, dtype: torch.dtype, stride: tuple[int, ...] | None = None) -> Tensor:
    """Make a hollow tensor, which is contiguous unless it is given a `stride`."""
    with torch_compat.without_dispatch_modes(), torch_compat.without_torch_function():
        stride = stride or torch.empty(shape, device="meta").stride()
        last = sum((size - 1) * step for size, step in zip(shape, stride))
        count = last + 1 if all(shape) else 0
        if count <= MOST_FOR_FLOATS:
            memory = torch.zeros(count, dtype=dtype, device="cpu")
        else:
            pages = mmap.mmap(-1, count * dtype.itemsize, **_MAPPING)
            memory = torch.frombuffer(pages, dtype=dtype)
        made = torch.empty(0, dtype=dtype, device="cpu")
        return made_up_values.add(made.set_(memory.untyped_storage(), 0, tuple(shape), stride))


class HollowMode(torch_compat.DispatchMode):  # type: ignore[misc]
    """Runs each op that reads a made-up tensor, and marks its results as made up."""

    supports_higher_order_operators = True

    def __init__(
        self, checker_of: Callable[[Op], OpChecker | None], on_read: Callable[[Tensor], None]
    ) -> None:
        """`on_read` hears of each made-up tensor that gives Python a number or a truth value."""
        super().__init__()
        self._checker_of, self._on_read = checker_of, on_read

    def cover_this_thread(self) -> None:
        """Lie beneath every other mode, so that the tracer sees the job's own ops.

        It may be called again, as it must be after `inference_mode`, whose exit switches off a
        mode that was entered inside it.
        """
        with torch_compat.modes_lifted() as lifted:
            if self not in lifted:
                self.__enter__()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if types and any(map(_dispatches_itself, tensors_in(args, kwargs))):
            return NotImplemented  # the subclass makes ops on plain tensors, which come back here
        if not isinstance(func, torch_compat.OpOverload) or _needs_no_values(func):
            return func(*args, **kwargs)
        with torch_compat.without_torch_function():
            tensors = list(tensors_in(args, kwargs))
            made_up = [each for each in tensors if each in made_up_values]
            if not made_up or str(kwargs.get("device")) == "meta":
                return func(*args, **kwargs)
            return self._check_and_run(func, (args, kwargs), made_up)

    def _check_and_run(self, op: Op, call: Arguments, made_up: list[Tensor]) -> Any:
        """The op may never reach its kernel, where it would have been checked."""
        was_checked, checker = state.checked, self._checker_of(op)
        try:
            if checker and not was_checked and (checked := checker.check(*call)):
                call, state.checked = checked, checker.covers_inner_ops
            if _is_composite(op):  # under `inference_mode`, such an op comes here whole
                with self:
                    return op.decompose(*call[0], **call[1])
            state.checked = True
            result = _run(op, call, made_up)
        finally:
            state.checked = was_checked
        if isinstance(result, (bool, int, float)):
            self._on_read(made_up[0])
        return result


def _dispatches_itself(tensor: Tensor) -> bool:
    return bool(torch_compat.keys_of(tensor).has(torch_compat.DispatchKey.Python))


@functools.cache
def _needs_no_values(op: Op) -> bool:
    return traits(op).always_views or traits(op).changes_no_value


@functools.cache
def _is_composite(op: Op) -> bool:
    has_kernel = functools.partial(torch_compat.has_kernel, op.name())
    is_known = torch_compat.has_any_kernel(op.name())
    return bool(is_known and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"))


def _run(op: Op, call: Arguments, made_up: list[Tensor]) -> Any:
    kind, (args, kwargs) = traits(op), call
    given = {**dict(zip(kind.parameters, args)), **kwargs}
    written = list(tensors_in(tuple(map(given.get, kind.written)), {}))
    if op.namespace == "c10d":  # a collective's schema does not say what it writes
        lists = (each for arg in args if isinstance(arg, list) for each in arg)
        written = list(tensors_in((*args, *lists), {}))
    for tensor in written:
        made_up_values.add(tensor)
    if kind.per_tensor and written and not torch_compat.schema(op).returns:  # an optimizer's update
        return None
    if op.name() in _SHARE_IN_PLACE and args[0][0].numel() > MOST_FOR_INTEGERS:
        return args[0], torch_compat.finished_work(args[0])  # every rank's copy is as hollow
    if op is torch.ops.aten.index.Tensor:
        args = (args[0], [part for index in args[1] for part in _as_positions(index)])
    inputs = list(tensors_in(args, kwargs))
    result, is_computed = _result(op, (args, kwargs), inputs, written)
    fresh = [each for each in tensors_in((result,), {}) if not any(each is t for t in inputs)]
    shaping = inputs[:1] if kind.name.startswith(_KEEP_THEIR_SHAPE) else inputs
    is_sized_by_values = torch.Tag.dynamic_output_shape in op.tags and kind.name != "index"
    is_unsure = any(each in made_up_shapes for each in shaping) or (
        is_sized_by_values and (len(inputs) == 1 or not made_up[-1].is_floating_point())
    )
    only_lent_its_shape = "self" in kind.unread and len(inputs) == 1  # as for `zeros_like`
    for tensor in fresh:
        if is_unsure:
            made_up_shapes.add(tensor)
        if is_unsure or not (is_computed and only_lent_its_shape):
            made_up_values.add(tensor)
    return result


def _as_positions(index: Tensor | None) -> list[Any]:
    """Turn a mask into the positions that it selects, from which a result's shape follows."""
    if index is None or index.dtype not in (torch.bool, torch.uint8) or not index.dim():
        return [index]
    positions = index.nonzero()
    if index in made_up_values:
        made_up_shapes.add(made_up_values.add(positions))
    return list(positions.unbind(1))


def _result(
    op: Op, call: Arguments, inputs: list[Tensor], written: list[Tensor]
) -> tuple[Any, bool]:
    """Give an op's result, and whether it was really computed."""
    args, kwargs = call
    try:
        if not all(map(is_dense, inputs)):
            raise NotImplementedError
        container, forms = _planned(op, _described(args), _described(tuple(kwargs.items())))
    except Exception:  # its shape depends on its values, or it is the job's own error
        return op(*args, **kwargs), True
    new = [form for form in forms if isinstance(form, _Form)]
    size = sum(each.numel() for each in inputs) + sum(math.prod(each.shape) for each in new)
    dtypes = [form.dtype for form in new] + [each.dtype for each in written]
    has_integers = not all(each.is_floating_point or each.is_complex for each in dtypes)
    if size <= (MOST_FOR_INTEGERS if has_integers else MOST_FOR_FLOATS):
        with contextlib.suppress(RuntimeError):  # such as a division by a made-up 0
            return _without_nan(op(*args, **kwargs), written), True
    parts = [
        hollow(form.shape, form.dtype, form.stride)
        if isinstance(form, _Form)
        else None
        if form is None
        else inputs[form]
        for form in forms
    ]
    if traits(op).name == "all":  # it is nearly always a test that the values are sane
        parts[0].fill_(True)  # type: ignore[union-attr]
    return container(parts) if container else parts[0], False


def _without_nan(result: Any, written: list[Tensor]) -> Any:
    """Zeros readily give 0/0, and a job that saw that would stop."""
    for tensor in tensors_in((result, written), {}):
        if tensor.is_floating_point() and tensor.element_size() > 1:
            tensor.nan_to_num_(0, 0, 0)
    return result


def _described(value: Any) -> Any:
    """Turn arguments into a key that holds all that decides the shapes of the results."""
    if isinstance(value, Tensor):
        return Tensor, _Form.of(value)
    if isinstance(value, (list, tuple)):
        return list, tuple(map(_described, value))
    if isinstance(value, torch.device):
        return torch.device, "meta"
    return type(value), value  # 1, 1.0 and True are equal as keys


@functools.lru_cache(maxsize=4096)
def _planned(op: Op, args: Any, options: Any) -> tuple[Any, list[_Form | int | None]]:
    """Run an op on the meta device, which is slow, and once serves all of a model's layers.

    Gives the type that holds its results, if there are several, and for each its form, or the
    position of the input tensor that it is.
    """
    inputs: list[Tensor] = []

    def rebuilt(described: Any) -> Any:
        kind, value = described
        if kind is Tensor:
            inputs.append(torch.empty_strided(*value[:2], dtype=value.dtype, device="meta"))
            return inputs[-1]
        return list(map(rebuilt, value)) if kind is list else value

    def planned(part: Any) -> _Form | int | None:
        if part is None:
            return None
        at = next((at for at, each in enumerate(inputs) if each is part), None)
        return _Form.of(part) if at is None else at

    result = op(*rebuilt(args), **dict(rebuilt(options)))
    if isinstance(result, (list, tuple)):
        return type(result), list(map(planned, result))
    return None, [planned(result)]
