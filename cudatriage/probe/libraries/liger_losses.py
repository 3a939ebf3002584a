"""Liger's losses, whose kernel takes a label that is too large for a logit of the next row."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import Tensor

from .. import torch_compat
from ..checks.checker import CheckScope, check_call, is_capturing
from ..checks.requirement import Requirement
from ..checks.violation import Call
from ..protocol.debug_log import tolerated
from ..replacing import Function, after_import, replace_method
from ..tensors import is_plain
from ..thread_state import state
from .adapter import Adapter

# For each loss, the argument and the dimension that give the number of classes.
_CLASSES = {"fused_linear_cross_entropy": ("weight", 0), "cross_entropy": ("_input", -1)}


class Liger(Adapter):
    def add_rules(self, scope: CheckScope) -> None:
        for loss in _CLASSES:
            after_import(f"liger_kernel.ops.{loss}", functools.partial(_cover, scope, loss))


def _cover(scope: CheckScope, loss: str, module: Any) -> None:
    with tolerated("check the labels of Liger's loss"):
        replace_method(module, f"{loss}_forward", functools.partial(_checked_loss, scope, loss))


def _checked_loss(
    scope: CheckScope, loss: str, forward: Function, /, *args: Any, **options: Any
) -> Any:
    if torch_compat.is_compiling() or state.ours or is_capturing():
        return forward(*args, **options)
    bound = inspect.signature(forward).bind(*args, **options)
    bound.apply_defaults()
    (sized, dimension), given = _CLASSES[loss], bound.arguments
    tensors = given.get(sized), given.get("target")
    if not all(isinstance(each, Tensor) and is_plain(each) for each in tensors):
        return forward(*args, **options)

    def rule(args: tuple[Any, ...], _: dict[str, Any]) -> list[Requirement]:
        classes, ignored = args[0].size(dimension), given["ignore_index"]
        return [Requirement.index("target", args[1], classes, "class-target", ignored=ignored)]

    call = Call(f"liger_{loss}", tensors, {})
    if enforcement := scope.enforcement_for(on_device=not call.on_host):
        check_call(call, rule, enforcement, not call.on_host)
    given["target"] = call.args[1]
    return forward(*bound.args, **bound.kwargs)
