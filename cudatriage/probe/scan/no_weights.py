"""Scans a model that is too large or too slow for this machine without its weights.

It decides when to drop them, makes each hollow, and keeps the scan from concluding anything from
a made-up value. Such a value can mislead in three ways, and each is listed as left out:

- It is itself the argument of a check, or gives the check its limit, as an expert's number does.
- Python reads it, and it steers the job's code (see `steered_code.py`).
- It ends up in a dataset, as a pseudo-label does.
"""

from __future__ import annotations

import functools
import os
import time
import types
import weakref
import zipfile
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules import module as module_hooks

from .. import torch_compat
from ..checks.checker import OpChecker
from ..checks.requirement import Requirement
from ..checks.violation import Call
from ..context.job_objects import JobObjects
from ..context.stack import LiveFrames, is_user, job_stack, package_of, source_line
from ..data.fetcher import CannotFetch
from ..libraries import weightless_loading
from ..protocol.records import LeftOut, NoWeights, Record
from ..replacing import Function, replace_method
from ..tensors import is_dense
from ..thread_state import in_loader, state, unobserved
from ..torch_compat import Op
from . import data_state
from .hollow import MOST_FOR_FLOATS, HollowMode, hollow, made_up_shapes, made_up_values
from .steered_code import SteeredCode

MOST_WEIGHTS = 200_000_000  # with gradients and Adam's state, these take 3.2 GB
MOST_STEP_SECONDS = 20.0  # of CPU time, which a busy machine does not change
# Bytes. `torch.load` maps a larger file, which may hold such a model.
LARGEST_FILE_READ, LARGEST_WITHOUT_WEIGHTS = 2**31, 2**28
USE_REAL = "(see --weights)"


class Weights:
    """The job's weights, which are real until `drop` is called."""

    def __init__(
        self,
        emit: Callable[[Record], None],
        checker_of: Callable[[Op], OpChecker | None],
        known_datasets: Callable[[], list[Any]],
    ) -> None:
        self.are_dropped = False
        self._emit, self._known_datasets = emit, known_datasets
        self._mode = HollowMode(checker_of, self._note_read)
        self._say_left_out = functools.cache(lambda text: emit(LeftOut(f"{text} {USE_REAL}")))
        self._may_drop = False
        self._real: weakref.WeakValueDictionary[int, Parameter] = weakref.WeakValueDictionary()
        self._count = 0  # of the elements in those
        self._step_began: float | None = None
        self._code = SteeredCode()
        # The digests of the datasets that were there before made-up values first left torch.
        self._earlier_data: set[int] | None = None

    def watch(self, choice: str) -> None:
        """Drop the weights now if the `choice` is "none", and otherwise once there is a need."""
        self._may_drop = True
        module_hooks.register_module_parameter_registration_hook(self._registered)
        replace_method(torch, "load", self._load)
        weightless_loading.cover(self)
        if choice == "none":
            self.drop("you asked for that")

    def drop(self, why: str) -> None:
        if self.are_dropped or not self._may_drop:
            return
        self.are_dropped = True
        self._emit(NoWeights(f"The scan ran without the model's weights, as {why} {USE_REAL}."))
        for weight in list(self._real.values()):
            _make_hollow(weight)
        self._mode.cover_this_thread()
        module_hooks.register_module_forward_pre_hook(self._module_called)
        for name in ("tolist", "numpy"):
            replace_method(Tensor, name, self._read_whole)
        replace_method(Tensor, "__reduce_ex__", self._pickled)
        os.environ[weightless_loading.LOAD_ON_ONE_THREAD] = "1"

    def _registered(self, module: Module, name: str, weight: Parameter | None) -> None:
        if weight is None or state.ours or in_loader() or torch.nn.parameter.is_lazy(weight):
            return
        if self.are_dropped:
            _make_hollow(weight)
            self._mode.cover_this_thread()
        elif id(weight) not in self._real:
            # Those on the meta device count, since real ones are about to take their place.
            self._real[id(weight)] = weight
            self._add_to_count(weight.numel())
            weakref.finalize(weight, self._add_to_count, -weight.numel())
            if self._count > MOST_WEIGHTS:
                self.drop(f"it has more than {MOST_WEIGHTS:,} of them")

    def _add_to_count(self, elements: int) -> None:
        self._count += elements

    def step_begins(self) -> None:
        self._step_began = time.process_time()

    def step_ends(self) -> None:
        began, self._step_began = self._step_began, None
        if began is not None and self._count and time.process_time() - began > MOST_STEP_SECONDS:
            self.drop(f"a step took more than {MOST_STEP_SECONDS:g} s of CPU time")

    def _module_called(self, module: Module, inputs: Any) -> None:
        own = [each for each in torch_compat.module_parameters(module).values() if each is not None]
        if own and (state.fetching or weightless_loading.would_be_cached(job_stack())):
            raise CannotFetch(f"the data code runs a model, which has no weights {USE_REAL}")
        for weight in own:  # a model that was copied or unpickled has registered none
            _make_hollow(weight)
        self._mode.cover_this_thread()

    def _load(self, load: Function, file: Any, *args: Any, **options: Any) -> Any:
        """Map a checkpoint, so that what is only copied into hollow weights is never read."""
        is_path = isinstance(file, (str, os.PathLike)) and os.path.isfile(file)
        largest = LARGEST_WITHOUT_WEIGHTS if self.are_dropped else LARGEST_FILE_READ
        # A file in torch's oldest format is no archive, and cannot be mapped.
        if is_path and os.path.getsize(file) > largest and zipfile.is_zipfile(file):
            file, options = os.fspath(file), {**options, "mmap": True}
        return load(file, *args, **options)

    def _pickled(self, reduce: Function, tensor: Tensor, protocol: int) -> Any:
        """Save a hollow tensor as one zero, so that a checkpoint does not fill the disk."""
        if self.is_saved_hollow(tensor):
            tensor = torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        return reduce(tensor, protocol)

    def is_saved_hollow(self, tensor: Tensor) -> bool:
        """Hear that a tensor is being saved, and say whether its bytes are to be left out."""
        if tensor not in made_up_values:
            return False
        self._note_escape()
        return tensor.numel() > MOST_FOR_FLOATS

    def stand_in_for(self, shape: Any, dtype: torch.dtype) -> Tensor | None:
        """A hollow tensor in place of one from a model's checkpoint, unless it is to be read."""
        is_large = torch.Size(shape).numel() > MOST_FOR_FLOATS
        return hollow(shape, dtype) if is_large and dtype.is_floating_point else None

    def leave_out(self, text: str) -> None:
        self._say_left_out(text)

    def _read_whole(self, read: Function, tensor: Tensor, *args: Any, **options: Any) -> Any:
        if tensor in made_up_values:
            self._note_read(tensor, is_whole=True)
        return read(tensor, *args, **options)

    def _note_read(self, tensor: Tensor, is_whole: bool = False) -> None:
        """Follow a made-up value that Python has been given."""
        stack = [] if state.ours else [each for each in job_stack() if package_of(each) != "torch"]
        if not stack:
            return
        is_users = is_user(stack[0])
        for file, line in self._code.note_read(stack) if is_users else ():
            self.leave_out(f"the code that the model's output decides on, at {_place(file, line)}")
        is_in_model = any(frame.f_code.co_name == "forward" for frame in stack)
        # A single number is nearly always a loss or a count. Any other integer may be a label.
        line_read = source_line(stack[0].f_code.co_filename, stack[0].f_lineno) or ""
        may_be_label = is_users and tensor.dtype is torch.int64 and "sum(" not in line_read
        if (is_whole or may_be_label) and not is_in_model:
            self._note_escape()

    def _note_escape(self) -> None:
        if self._earlier_data is None and not state.ours:
            self._earlier_data = set()
            held = JobObjects.of(job_stack(), []).instances("Dataset")
            with unobserved():
                self._earlier_data = set(map(_digest, [*self._known_datasets(), *held]))

    def may_have_made(self, dataset: Any) -> bool:
        """Whether a dataset holds made-up tensors, or is newer than made-up lists and arrays."""
        if not self.are_dropped:
            return False
        tensors: list[Tensor] = []
        digest = _digest(dataset, tensors.append)
        is_newer = self._earlier_data is not None and digest not in self._earlier_data
        return is_newer or any(each in made_up_values for each in tensors)

    def voids(self, call: Call, need: Requirement, stack: LiveFrames) -> bool:
        """Whether a check means nothing, for want of weights. If so, it is listed as left out."""
        if not self.are_dropped:
            return False
        is_made_up = need.tensor in made_up_values or any(t in made_up_shapes for t in call.tensors)
        steered = self._code.steered_frame(stack)
        if (is_made_up or steered) and torch_compat.backward_pass_id() == -1:
            frame = steered or next((each for each in stack if package_of(each) != "torch"), None)
            self.leave_out(f"the check of {call.name}{_at(frame)}, which depends on the weights")
        return is_made_up or steered is not None

    def steers(self, stack: LiveFrames) -> bool:
        """Whether these frames may have got here because of a made-up value."""
        return self._code.steered_frame(stack) is not None

    def may_explain(self, stack: LiveFrames) -> bool:
        """Whether an error that came through these frames may be a made-up value's doing."""
        lines = (source_line(f.f_code.co_filename, f.f_lineno) or "" for f in stack[:1])
        is_assert = self.are_dropped and any(line.startswith("assert") for line in lines)
        return made_up_shapes.in_use or is_assert or self.steers(stack)


def _make_hollow(weight: Tensor) -> None:
    if weight in made_up_values or torch.nn.parameter.is_lazy(weight):
        return
    if is_dense(weight) and weight.is_floating_point():
        with torch.inference_mode(weight.is_inference()):
            weight.data = hollow(weight.shape, weight.dtype)


def _digest(dataset: Any, on_tensor: Callable[[Tensor], None] = lambda tensor: None) -> int:
    return data_state.digest(types.SimpleNamespace(dataset=dataset, collate_fn=None), on_tensor)


def _place(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}"


def _at(frame: FrameType | None) -> str:
    return f" at {_place(frame.f_code.co_filename, frame.f_lineno)}" if frame else ""
