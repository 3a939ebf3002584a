"""Remembers where each weight was built, and which config files the job read.

A limit is usually the size of a weight, and by the time of the crash the calls that built it have
long returned. So as a module registers a weight, the stack is copied.
"""

from __future__ import annotations

import collections
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as module_hooks

from .. import torch_compat
from ..context.job_objects import StackCopy, copy_stack, revived
from ..context.stack import PROBE_FOLDER, is_user_file, walk
from ..hooks.events import file_opened
from ..hooks.file_reads import hook_opens
from ..protocol.debug_log import tolerated
from ..tensors import is_dense
from ..thread_state import in_loader
from .op_log import OpLog, Ref, Version, refs_in
from .op_traits import traits

MOST_REPEATS = 4  # of one stack and shape that keep their values: a deep model repeats its blocks
MOST_ITEMS = 64  # of a container that is copied
MOST_CONFIG_FILES = 200
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".py")
# The argument whose columns or filters become the features of the result.
_WEIGHT_ARGUMENTS = {"addmm": "mat2", "mm": "mat2", "bmm": "mat2", "convolution": "weight"}
_WEIGHT_SLOTS = {"AddmmBackward0": 2, "MmBackward0": 1, "ConvolutionBackward0": 1}
MOST_VISITS = 300  # on the way back from a tensor to its weight


class Construction(NamedTuple):
    shape: tuple[int, ...]
    stack: StackCopy


class Constructions:
    def __init__(self) -> None:
        self.config_files: dict[str, None] = {}  # in the order first opened
        self._built: dict[int, tuple[weakref.ref[Module], dict[str, Construction]]] = {}
        self._repeats: collections.Counter[object] = collections.Counter()
        self._is_listening = False

    def listen(self) -> None:
        if not self._is_listening:
            self._is_listening = True
            module_hooks.register_module_parameter_registration_hook(self._registered)
            module_hooks.register_module_buffer_registration_hook(self._registered)
            hook_opens()
            file_opened.subscribe(self._opened)

    def _opened(self, path: str) -> None:
        is_wanted = path.endswith(CONFIG_SUFFIXES) and len(self.config_files) < MOST_CONFIG_FILES
        if is_wanted and not in_loader() and is_user_file(path):
            self.config_files[os.path.abspath(path)] = None

    def _registered(self, module: Module, name: str, weight: Tensor | None) -> None:
        if weight is None or torch_compat.is_compiling():
            return
        with tolerated("note where a weight was built"):
            key = id(module)
            if key not in self._built:
                self._built[key] = weakref.ref(module, lambda _: self._built.pop(key, None)), {}
            own, is_lazy = self._built[key][1], "Uninitialized" in type(weight).__name__
            # Loading or tying a weight registers it again, with the size that it already had.
            if is_lazy or name == "bias" or (name in own and own[name].shape == weight.shape):
                return
            frames = walk(sys._getframe(1))
            stack = [
                each for each in frames if not each.f_code.co_filename.startswith(PROBE_FOLDER)
            ]
            while stack and stack[0].f_globals is vars(module_hooks):
                del stack[0]
            place = weight.shape, *((id(each.f_code), each.f_lasti) for each in stack)
            self._repeats[hash(place)] += 1
            most = MOST_ITEMS if self._repeats[hash(place)] <= MOST_REPEATS else 0
            own[name] = Construction(tuple(weight.shape), copy_stack(stack, most))

    def weights(self) -> Iterator[tuple[Tensor, Construction]]:
        """Each living weight that still has the shape that it was built with."""
        for reference, own in list(self._built.values()):
            for name, built in list(own.items()):
                weight = getattr(reference(), name, None)
                if isinstance(weight, Tensor) and weight.shape == built.shape:
                    yield weight, built

    def building(self, module: Module) -> StackCopy | None:
        """A stack from inside this module's own `__init__`."""
        for part in module.modules():
            for built in self._built.get(id(part), (None, {}))[1].values():
                for depth, frame in enumerate(built.stack):
                    is_its = revived(frame.names.get("self")) is module
                    if is_its and frame.code.co_name == "__init__":
                        return built.stack[depth:]
        return None


constructions = Constructions()


class WeightSize(NamedTuple):
    built: Construction
    dim: int


def sized_by(tensor: Tensor, size: int, log: OpLog | None, dim: int | None) -> WeightSize | None:
    """Find the weight that gave a tensor one of its sizes, such as the head behind some logits.

    `dim` is the dimension that has the size, where the op fixes that.
    """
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
