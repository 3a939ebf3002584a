"""Copies what the job's frames show of a bad tensor, while they are alive."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import torch_compat
from ..checks.requirement import Requirement
from ..checks.violation import CallSite
from ..context.job_objects import JobObjects
from ..context.names import (
    as_passed,
    keeps,
    module_path,
    non_finite_weight,
    running_modules,
    variable_name,
)
from ..context.stack import (
    LiveFrames,
    describe,
    is_compiled,
    is_user,
    library_frame,
    package_of,
    source_line,
)
from ..history.op_log import OpSite
from ..libraries.adapters import ask
from ..protocol.pinpoint import Frame
from ..tensors import FINITE, worst
from ..thread_state import run_apart
from .batch_layout import batch_in_use
from .limit.limit_path import LimitStart
from .lookup import JobHistory

MOST_FRAMES = 60


def read_call_site(
    history: JobHistory,
    note: Callable[[str], None],
    stack: LiveFrames,
    need: Requirement,
    operand: Any = None,
    whole: bool = True,
) -> CallSite:
    """Read the line, the step and, if `whole`, the rest. `operand` is the op's first argument."""
    user_frame = next(filter(is_user, stack), None)
    if user_frame is not None and is_compiled(stack[: stack.index(user_frame)]):
        note("The op ran in compiled code, so its line is not known. `cudatriage run` finds it.")
        user_frame = None
    site = CallSite(describe(user_frame) if user_frame else None, history.training.steps)

    def read_context() -> None:
        site.frames = tuple(map(describe, reversed(stack[:MOST_FRAMES])))
        passed = as_passed(need.tensor, need.argument, stack) if need.total is None else need.tensor
        modules = running_modules(stack)
        site.shape, site.module = tuple(passed.shape), module_path(stack)
        site.objects = JobObjects.of(stack, modules)
        if inner := library_frame(stack):
            site.library_frame, site.library = describe(inner), package_of(inner)
        site.global_step = _global_step(stack)
        site.module_classes = tuple(type(each).__name__ for each in modules)
        site.indexes_table = isinstance(operand, Tensor) and keeps(modules, operand)
        if user_frame is not None:
            same_shape = passed.shape == need.tensor.shape
            site.variable = variable_name(need.tensor if same_shape else passed, user_frame)
        if worst(need.tensor) != FINITE:
            site.non_finite_weight = non_finite_weight(stack)

    def read_batch() -> None:
        site.fetch = torch_compat.fetch_in_progress(stack)
        batch = None if site.fetch else batch_in_use(stack, history.batches)
        site.batch = batch.serial if batch else None

    def read_limit() -> None:
        site.limit_start = LimitStart.of(need, operand, stack, history.log)

    if whole and need.limit is not None:
        run_apart(read_limit, "find what has the limit's size", note)
    if whole:
        run_apart(read_context, "find the context", note)
        run_apart(read_batch, "find the batch", note)
    return site


def call_site_at(place: OpSite, job: JobObjects) -> CallSite:
    """The site of an op that is judged away from its own frames."""
    code = source_line(place.file, place.line) if place.file else None
    frame = Frame(place.file, place.line, None, code) if place.file else None
    site = CallSite(frame, place.step, objects=job)
    if place.library is not None:
        site.library_frame = Frame(*place.library, source_line(*place.library[:2]), user=False)
        site.library = re.split(r"[/\\]", re.split(r"-packages.", place.library[0])[-1])[0]
    return site


def _global_step(stack: LiveFrames) -> int | None:
    """The count that a trainer, or the user's own `global_step`, keeps across a resume."""
    for frame in stack:
        step = ask(operator.methodcaller("global_step", frame.f_locals.get("self")))
        if step is None and is_user(frame):
            step = frame.f_locals.get("global_step")
        if type(step) is int:
            return step
    return None
