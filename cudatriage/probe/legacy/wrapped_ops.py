"""Wraps torch's Python functions, and stops a call that breaks its op's rule."""

from __future__ import annotations

import collections
import functools
import json
from typing import Any, Callable

import torch
from torch import Tensor

from .. import torch_compat
from ..checks.op_rules import CHECKS, ArgumentNames
from ..checks.requirement import Requirement, Rule
from ..context.stack import LiveFrames, job_stack, may_catch_index_error
from ..device_assert import DeviceAssertError, IndexDeviceAssertError
from ..protocol.records import HostFinding, Note, Record, to_json
from ..replacing import Function, replace_function, replace_method
from ..tensors import is_plain, tensors_in
from ..thread_state import in_loader
from .describing import Describer

MOST_HOST_ERRORS = 3  # for one line. After that the job is clearly handling them.

# The native functions are wrapped, and not those of torch.nn.functional, which a job may import by
# name. Indexing is left out: a wrapped `Tensor.__getitem__` breaks `torch.tensor([t[0], t[1]])`.
_WRAPPED = (
    (torch_compat.native_nn, "nll_loss nll_loss2d nll_loss_nd cross_entropy_loss"),
    (torch_compat.native_nn, "multi_margin_loss binary_cross_entropy"),
    (torch.nn.functional, "one_hot"),
    (torch, "embedding embedding_bag embedding_renorm_ index_select gather scatter scatter_add"),
    (Tensor, "index_select gather scatter scatter_ scatter_add scatter_add_"),
)
# The names under which the table of checks has these functions' rules.
_LISTED_AS = {"nll_loss": "nll_loss_nd", "nll_loss2d": "nll_loss_nd", "embedding": "embedding.out"}


class WrappedOp:
    """One wrapped function, with its rule."""

    def __init__(self, name: str) -> None:
        self.name, listed = name, f"aten::{_LISTED_AS.get(name, name)}"
        self._rule: Rule = next(check.rule for check in CHECKS if listed in check.ops)
        self._argument_names = ArgumentNames(torch_compat.jit_schemas(f"aten::{name}")[0])

    def first_broken(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Requirement | None:
        kwargs = {"self" if name == "input" else name: value for name, value in kwargs.items()}
        needs = self._rule(self._argument_names.bind(args, kwargs))
        return next((need for need in needs if need.bad.any()), None)


class WrappedOps:
    def __init__(
        self,
        describer: Describer,
        emit: Callable[[Record], None],
        seems_on_device: Callable[[Tensor], bool | None] | None,
    ) -> None:
        """`seems_on_device` is given where the job runs on the CPU."""
        self._describer, self._emit, self._seems_on_device = describer, emit, seems_on_device
        self._host_errors: collections.Counter[object] = collections.Counter()
        self._unchecked: set[str] = set()
        self._has_finding = False

    def install(self) -> None:
        for owner, names in _WRAPPED:
            replace = replace_method if owner is Tensor else replace_function
            for name in filter(functools.partial(hasattr, owner), names.split()):
                original = getattr(owner, name)
                around = functools.partial(self._call, WrappedOp(name))
                torch_compat.list_beside(original, replace(owner, name, around))

    def _call(self, _op: WrappedOp, _original: Function, *args: Any, **options: Any) -> Any:
        """Its own parameters are named apart from the op's keywords."""
        tensors = list(tensors_in(args, options))
        on_device = list(map(self._is_on_device, tensors))
        if True in on_device and _can_read(tensors):
            self._check(_op, args, options)
        elif self._seems_on_device is not None:
            try:
                return _original(*args, **options)
            except (IndexError, RuntimeError) as error:
                # On the host, torch's own check comes first and costs nothing.
                if _can_read(tensors) and not in_loader():
                    self._check(_op, args, options, error, False not in on_device)
                raise
        return _original(*args, **options)

    def _is_on_device(self, tensor: Tensor) -> bool | None:
        return tensor.is_cuda or (
            self._seems_on_device is not None and self._seems_on_device(tensor)
        )

    def _check(
        self,
        op: WrappedOp,
        args: tuple[Any, ...],
        options: dict[str, Any],
        host_error: Exception | None = None,
        may_be_on_device: bool = False,
    ) -> None:
        try:
            broken = op.first_broken(args, options)
            if broken is None:
                return
            stack = job_stack()
            is_unsure = may_be_on_device and not may_catch_index_error(stack)
            host_error = None if is_unsure else host_error
            if host_error is not None and self._is_handled_by_the_job(stack):
                return
            finding = self._describer.violation(op.name, broken, stack)
            finding.facts.device_unsure = is_unsure
        except Exception as error:
            if host_error is None and op.name not in self._unchecked:
                self._unchecked.add(op.name)
                text = f"The check of {op.name} failed, so it ran unchecked: {error!r:.300}"
                self._emit(Note(text))
            return
        if host_error is not None:
            self._emit(HostFinding(**vars(finding)))
        elif not self._has_finding:
            self._has_finding = True
            self._emit(finding)
        kind = IndexDeviceAssertError if isinstance(host_error, IndexError) else DeviceAssertError
        raise kind(finding.message, json.loads(to_json(finding))) from None

    def _is_handled_by_the_job(self, stack: LiveFrames) -> bool:
        path = tuple((frame.f_code, frame.f_lineno) for frame in stack)
        self._host_errors[path] += 1
        return self._host_errors[path] > MOST_HOST_ERRORS


def _can_read(tensors: list[Tensor]) -> bool:
    """Whether their values can be read now, which they cannot while a graph is being recorded."""
    if torch_compat.jit_tracing_state() or not all(map(is_plain, tensors)):
        return False
    is_capturing = getattr(torch.cuda, "is_current_stream_capturing", None)
    return not (is_capturing and any(tensor.is_cuda for tensor in tensors) and is_capturing())
