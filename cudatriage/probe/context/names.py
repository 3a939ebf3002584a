"""The user's own names for the running module and for a tensor, read from the live frames."""

from __future__ import annotations

import ast
import contextlib
import inspect
import itertools
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module

from .. import torch_compat
from ..tensors import NAN, equal, is_dense, worst
from .stack import LiveFrames, is_user, nodes_around

_WRAPPER_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_WRAPPERS_OF_MODULE = {
    "DataParallel",
    "DistributedDataParallel",
    "DeepSpeedEngine",
    "FullyShardedDataParallel",
    "AveragedModel",
}


def running_modules(stack: LiveFrames) -> list[Module]:
    """The modules whose methods are on the stack, outermost first."""
    selves = (frame.f_locals.get("self") for frame in reversed(stack))
    return list({id(each): each for each in selves if isinstance(each, Module)}.values())


def keeps(modules: list[Module], tensor: Tensor) -> bool:
    """Whether the tensor is (a view of) a table that one of the modules keeps between calls."""
    kept = (
        value
        for module in modules
        for value in (
            *torch_compat.module_parameters(module).values(),
            *torch_compat.module_buffers(module).values(),
            *vars(module).values(),
        )
        if is_dense_tensor(value)
    )
    memory = tensor.untyped_storage().data_ptr() if is_dense(tensor) else None
    return any(each.untyped_storage().data_ptr() == memory for each in kept)


def module_path(stack: LiveFrames) -> str | None:
    running = running_modules(stack)
    if not running:
        return None
    parent = _enclosing_model(running[0], stack)
    path: list[str] = []
    for module in running:
        # A module made on the spot, such as a loss, is in no parent and adds nothing to the path.
        names = _names_below(parent, module)
        if names is not None:
            path += names
            parent = module
        elif not path and next(module.children(), None) is not None:
            parent = module
    return ".".join(path) or None


def path_in_models(module: Module, candidates: Iterable[Any]) -> str | None:
    """The module's dotted path in the largest model among `candidates` that holds it."""
    return ".".join(_names_below(_largest_holder(module, candidates), module) or ()) or None


def _largest_holder(module: Module, candidates: Iterable[Any]) -> Module:
    models = [
        value
        for value in candidates
        if isinstance(value, Module) and any(each is module for each in value.modules())
    ]
    return max(models, key=lambda model: sum(1 for _ in model.modules()), default=module)


def _enclosing_model(module: Module, stack: LiveFrames) -> Module:
    """The largest model in the user's variables that holds `module`: `model.encoder(x)` and
    checkpoint recomputation leave the model itself off the stack."""
    frames = filter(is_user, stack)
    return _largest_holder(
        module,
        (v for frame in frames for v in (*frame.f_locals.values(), *frame.f_globals.values())),
    )


def _names_below(parent: Module, module: Module) -> list[str] | None:
    name = next((name for name, each in parent.named_modules() if each is module), None)
    if name is None:
        return None
    names = []
    for part in filter(None, name.split(".")):
        classes = {kind.__name__ for kind in type(parent).__mro__}
        if part not in _WRAPPER_ATTRIBUTES and not (
            part == "module" and classes & _WRAPPERS_OF_MODULE
        ):
            names.append(part)
        parent = torch_compat.module_children(parent)[part] or parent
    return names


def non_finite_weight(stack: LiveFrames) -> str | None:
    """The name of a NaN parameter or buffer in a model that is running or in reach."""
    in_reach = [v for frame in filter(is_user, stack) for v in frame.f_locals.values()]
    models = [v for v in running_modules(stack)[:1] + in_reach if isinstance(v, Module)]
    for model in models:
        for name, weight in (*model.named_parameters(), *model.named_buffers()):
            if is_dense(weight) and worst(weight.detach()) == NAN:
                return name
    return None


def as_passed(tensor: Tensor, argument: str, stack: LiveFrames) -> Tensor:
    """Undo the flattening that `torch.nn` does in Python, as `embedding_bag` does."""
    in_torch = itertools.takewhile(
        lambda frame: frame.f_globals.get("__name__", "").startswith("torch.nn."), stack
    )
    for frame in in_torch:
        outer: Any = frame.f_locals.get(argument)
        if is_dense_tensor(outer) and equal(outer.reshape(-1), tensor.reshape(-1)):
            tensor = outer
    return tensor


def variable_name(tensor: Tensor, frame: FrameType) -> str | None:
    """What the frame calls this tensor, preferring a name in the statement that is running."""
    around = nodes_around(frame.f_code.co_filename, frame.f_lineno)
    running = (each for node in around if isinstance(node, ast.expr) for each in ast.walk(node))
    named = [_look_up(node, frame) for node in running]
    named = [(name, value) for name, value in named if is_dense_tensor(value)]
    local = [(name, value) for name, value in frame.f_locals.items() if is_dense_tensor(value)]
    return next(
        itertools.chain(
            (name for name, value in named if _same_view(value, tensor)),
            (name for name, value in named if equal(value, tensor)),  # as in `labels.to(device)`
            (name for name, value in local if _same_view(value, tensor)),
        ),
        None,
    )


def is_dense_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and is_dense(value)


def _same_view(left: Tensor, right: Tensor) -> bool:
    return all(ask(left) == ask(right) for ask in (Tensor.data_ptr, Tensor.size, Tensor.stride))


def _look_up(node: ast.AST, frame: FrameType) -> tuple[str, Any]:
    """The text and value of `a`, `a.b` or `a["b"]`, found without running the user's code."""
    if isinstance(node, ast.Name):
        return node.id, frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        text, owner = _look_up(node.value, frame)
        buffers = torch_compat.module_buffers(owner) if isinstance(owner, Module) else {}
        value = buffers.get(node.attr, inspect.getattr_static(owner, node.attr, None))
        return f"{text}.{node.attr}", value
    if isinstance(node, ast.Subscript):
        text, owner = _look_up(node.value, frame)
        owner = dict(enumerate(owner)) if type(owner) in (list, tuple) else owner
        with contextlib.suppress(TypeError, ValueError):  # the key is no constant, or it is no dict
            is_boxed = type(node.slice).__name__ == "Index"  # as it is before Python 3.9
            key = ast.literal_eval(vars(node.slice)["value"] if is_boxed else node.slice)
            return f"{text}[{key!r}]", dict.get(owner, key)
    return "", None
