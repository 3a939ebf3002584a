"""Checks each call of a wrapped op, and stops one that would trip its kernel."""

from __future__ import annotations

import collections
import functools
import json
import sys
import traceback
from typing import Any, Callable

import torch
from torch import Tensor

from .. import torch_compat
from ..device_assert import DeviceAssertError, IndexDeviceAssertError
from ..protocol.records import HostFinding, Note, Record, to_json
from ..replacing import Function
from .bounds import RULES, Bounds, BoundsRule
from .cpu_mapping import CpuMapping
from .describing import Describer, Stack, is_users
from .recent_batches import is_loading
from .torch_replacing import replace_op

MOST_HOST_ERRORS = 3  # for one line. After that the job is clearly handling them.


class WrappedOps:
    def __init__(
        self,
        describer: Describer,
        emit: Callable[[Record], None],
        mapping: CpuMapping | None,
    ) -> None:
        """`mapping` is given where the CPU stands in for the GPU."""
        self._describer, self._emit, self._mapping = describer, emit, mapping
        self._host_errors: collections.Counter[object] = collections.Counter()
        self._unchecked: set[str] = set()
        self._has_finding = False

    def install(self) -> None:
        for owner, names, rule in RULES:
            for name in names.split():
                replace_op(owner, name, functools.partial(self._call, name, rule))

    def _call(
        self, _name: str, _rule: BoundsRule, _op: Function, *args: Any, **options: Any
    ) -> Any:
        """Its own parameters are named apart from the op's keywords."""
        tensors = [each for each in (*args, *options.values()) if isinstance(each, Tensor)]
        if any(map(self._is_on_device, tensors)) and _can_read(tensors):
            self._check(_name, _rule, args, options)
        elif self._mapping is not None:
            try:
                return _op(*args, **options)
            except (IndexError, RuntimeError) as error:
                # On the host, torch's own check comes first and costs nothing.
                if _can_read(tensors) and not is_loading():
                    self._check(_name, _rule, args, options, error)
                raise
        return _op(*args, **options)

    def _is_on_device(self, tensor: Tensor) -> bool:
        return tensor.is_cuda or bool(self._mapping and self._mapping.seems_on_device(tensor))

    def _check(
        self,
        name: str,
        rule: BoundsRule,
        args: tuple[Any, ...],
        options: dict[str, Any],
        host_error: Exception | None = None,
    ) -> None:
        try:
            broken = next(filter(_is_broken, rule(*args, **options)), None)
            if broken is None:
                return
            stack = list(traceback.walk_stack(sys._getframe()))
            is_unsure = host_error is not None and self._may_be_on_device(stack)
            host_error = None if is_unsure else host_error
            if host_error is not None and self._is_handled_by_the_job(stack):
                return
            finding = self._describer.violation(name, broken, stack)
            finding.facts.device_unsure = is_unsure
        except Exception as error:
            if host_error is None and name not in self._unchecked:
                self._unchecked.add(name)
                self._emit(Note(f"The check of {name} failed, so it ran unchecked: {error!r:.300}"))
            return
        if host_error is not None:
            self._emit(HostFinding(**vars(finding)))
        elif not self._has_finding:
            self._has_finding = True
            self._emit(finding)
        kind = IndexDeviceAssertError if isinstance(host_error, IndexError) else DeviceAssertError
        raise kind(finding.message, json.loads(to_json(finding))) from None

    def _may_be_on_device(self, stack: Stack) -> bool:
        """The job uses the made-up GPU, and no code of its own expects an IndexError."""
        codes = (frame.f_code for frame, _ in stack if is_users(frame.f_code.co_filename))
        expects = any("IndexError" in c.co_names or c.co_name == "__getitem__" for c in codes)
        return self._mapping is not None and self._mapping.is_in_use and not expects

    def _is_handled_by_the_job(self, stack: Stack) -> bool:
        path = tuple((frame.f_code, line) for frame, line in stack)
        self._host_errors[path] += 1
        return self._host_errors[path] > MOST_HOST_ERRORS


def _is_broken(bounds: Bounds) -> bool:
    return bool(bounds.bad_in(bounds.tensor.detach()).any())


def _can_read(tensors: list[Tensor]) -> bool:
    """Not while a graph is being recorded, and not torch's own subclasses, which hold no data."""
    kinds = {type(tensor) for tensor in tensors} - {Tensor, torch.nn.Parameter}
    if torch_compat.jit_tracing_state() or any(k.__module__.startswith("torch.") for k in kinds):
        return False
    is_capturing = getattr(torch.cuda, "is_current_stream_capturing", None)
    return not (is_capturing and any(tensor.is_cuda for tensor in tensors) and is_capturing())
