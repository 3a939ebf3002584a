"""Feeds every op of the job to the log."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_compat
from ..checks.checker import is_capturing
from ..context.stack import is_compiled, is_library_file, is_user_file, walk
from ..hooks.every_op import EveryOpMode
from ..tensors import FINITE, is_dense, severity, worst
from ..thread_state import state
from ..torch_compat import Op
from .batches import Batch
from .forward_sites import ForwardSites
from .numpy_faults import NumpyFaults
from .op_log import Geometry, LoggedOp, OpLog, OpSite, Version
from .op_traits import data_inputs, outputs_of, read_inputs, refs_in, traits

BUDGET_VARIABLE = "CUDATRIAGE_TRACE_MB"
DEFAULT_BUDGET_MB = 1024
SMALL_BUDGET, LARGEST_WHEN_SMALL = 2**26, 2**22  # bytes
_UNINITIALISED = ("empty", "new_empty", "resize")
_MOVES = frozenset(
    "to copy clone cat stack pin_memory zeros zero set lift_fresh local_scalar_dense".split()
)


class _Call(NamedTuple):
    op: Op
    given: dict[str, Any]
    logged: dict[str, Any]  # the same arguments, with a Ref for each tensor
    result: Any
    had_stand_in: bool


class Tracer:
    def __init__(
        self, step: Callable[[], int], note: Callable[[str], None], *, small: bool = False
    ) -> None:
        """A `small` one keeps no large tensor, so it cannot run the device out of memory."""
        self.log = OpLog(SMALL_BUDGET, LARGEST_WHEN_SMALL) if small else OpLog(_budget())
        self.finds_non_finite = True  # in every output, which waits for the device
        self.most_ops = math.inf
        self.has_computed = False  # it has seen an op that does more than move a batch
        self.on_stop: Callable[[], None] = lambda: None  # called as it stops by itself
        self._mode = self._new_mode()
        self.active = False
        self.on_non_finite: Callable[[Tensor, OpSite], None] | None = None
        self._step, self._note = step, note
        self._lock = threading.RLock()
        self._forward_sites = ForwardSites()
        self._numpy = NumpyFaults(lambda name: site_here(name, step()))

    def _new_mode(self) -> EveryOpMode:
        return EveryOpMode(self.run, lambda: self.active and not is_capturing())

    def _replace_lock(self) -> None:
        self._lock = threading.RLock()  # the thread that held it is not in the forked child

    def start(self) -> None:
        self.active = True
        self._numpy.listen()
        self._cover_new_threads()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._replace_lock)
        contextlib.ExitStack().enter_context(self._new_mode())  # for the rest of the process

    def resume(self) -> None:
        """On this thread. Not beneath a mode of the job's, whose exit would take ours off."""
        if not torch_compat.dispatch_modes():
            self._numpy.listen()
            self._mode.__enter__()

    def pause(self) -> bool:
        """False where a mode of the job's lies over ours, which must then stay for now."""
        modes = torch_compat.dispatch_modes()
        if modes and modes[-1] is self._mode:
            self._numpy.stop()
            self._mode.__exit__(None, None, None)
        return self._mode not in modes[:-1]

    def tag(self, batch: Batch) -> None:
        """Mark a batch's tensors as the place where a path ends."""
        with self._lock:
            fresh: dict[int, Version] = {}
            for field in batch.fields:
                tensor = field.delivered()
                if tensor is not None:
                    key = torch_compat.storage_id(tensor.untyped_storage())
                    if key not in fresh:
                        fresh[key] = self.log.renew(tensor, Version(from_batch=True))
                    fresh[key].deliveries.append((batch, field, Geometry.of(tensor)))

    def _cover_new_threads(self) -> None:
        # Dispatch modes belong to one thread, and DataParallel runs the model in others.
        start = threading.Thread.start

        def start_traced(thread: Any) -> None:
            run = thread.run

            def run_traced() -> None:
                del thread.run
                with self._new_mode():
                    run()

            if self.active and thread.name != "cudatriage":
                thread.run = run_traced
            start(thread)

        threading.Thread.start = start_traced  # type: ignore[method-assign, assignment]

    def run(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], site: OpSite | None = None
    ) -> Any:
        """`site` is for an op that is run again, away from its line."""
        # Half of all ops are views. They need no record, and a line only for their gradients.
        is_view = traits(op).always_views and not self.finds_non_finite
        if is_view and self._safely(self._skips_view, op, args):
            return op(*args, **kwargs)
        self.has_computed |= not _only_moves(op)
        given = {**dict(zip(traits(op).parameters, args)), **kwargs}
        before, stand_ins = self._safely(self._before, op, given), state.stand_ins
        try:
            result = op(*args, **kwargs)
        except torch.cuda.OutOfMemoryError:
            self._note("The trace gave its memory back to the job, so its answer is coarser.")
            self.log.budget //= 4
            self.log.clear()
            before, result = None, op(*args, **kwargs)
        if before is not None:
            call = _Call(op, given, before, result, state.stand_ins != stand_ins)
            self._safely(self._after, op, call, site)
        if self.log.serial > self.most_ops:
            self._stop()
        return result

    def _stop(self) -> None:
        self.active = False
        self.log.clear()
        self.on_stop()

    def _safely(self, work: Callable[..., Any], *args: Any) -> Any:
        was_ours, state.ours = state.ours, True
        try:
            with self._lock, torch_compat.without_torch_function():
                return work(*args)
        except Exception as error:
            # A log with a hole in it would give wrong answers.
            self._stop()
            self._note(f"Tracing stopped at {args[0]}: {error!r}")
            return None
        finally:
            state.ours = was_ours

    def _skips_view(self, op: Op, args: tuple[Any, ...]) -> bool:
        if not args or not is_dense(args[0]):
            return False
        self._note_weight(args[0])
        return True

    def _before(self, op: Op, given: dict[str, Any]) -> dict[str, Any]:
        self._forward_sites.label_nodes()
        arguments = {name: self._logged(value) for name, value in given.items()}
        if not traits(op).changes_no_value:
            written = refs_in({name: arguments.get(name) for name in traits(op).written})
            for contents in {ref.contents for _, ref in written}:
                contents.freeze()
        return arguments

    def _logged(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._logged(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if not is_dense(value):
            return _OPAQUE
        self._note_weight(value)
        return self.log.ref(value)

    def _note_weight(self, tensor: Tensor) -> None:
        if isinstance(tensor, torch.nn.Parameter):
            version = self.log.version(tensor)
            version.weight = version.through_weights = True
            version.from_batch = False

    def _after(self, op: Op, call: _Call, site: OpSite | None) -> None:
        _, given, arguments, result, _ = call
        site, node = (site, None) if site else self._site(call)
        if traits(op).name == "lift_fresh" and is_dense(result):
            version = self.log.version(result)
            version.entered, version.numpy_fault = site, self._numpy.behind(site)
        elif traits(op).per_tensor:
            # The first argument may be a number, as in `_foreach_pow(beta, steps)`.
            for k in range(len(next(v for v in arguments.values() if isinstance(v, list)))):
                entry = _entry(given, k), _entry(arguments, k), result and result[k : k + 1]
                self._record(_Call(op, *entry, call.had_stand_in), site, node)
        elif not traits(op).changes_no_value:
            self._record(call, site, node)

    def _site(self, call: _Call) -> tuple[OpSite, int | None]:
        """Where the op is, and its autograd node if it runs in backward."""
        site = site_here(traits(call.op).name, self._step())
        node = torch_compat.current_node()
        if node is not None and not torch.is_grad_enabled():
            forward = self._forward_sites.of(node) or site
            return dataclasses.replace(forward, backward=True), torch_compat.node_number(node)()
        if torch.is_grad_enabled() and self.finds_non_finite:
            self._forward_sites.add(outputs_of(call.op, call.given, call.result), site)
        return site, None

    def _record(self, call: _Call, site: OpSite, node: int | None) -> None:
        op, arguments, outputs = call.op, call.logged, outputs_of(call.op, call.given, call.result)
        refs = list(refs_in(arguments))
        overwritten = {ref.version for name, ref in refs if name in traits(op).written}
        aliased = {ref.version for _, ref in refs} - overwritten
        complete = not any(item is _OPAQUE for item in _flat(arguments))
        record = LoggedOp(op, arguments, [], site, complete, call.had_stand_in)
        made: set[Version] = set()
        for output in outputs:
            previous = self.log.version(output) if is_dense(output) else None
            if previous is None or previous in aliased:
                record.outputs.append(None)
                continue
            if previous not in made:
                made.add(self.log.renew(output, _new_version(record, output, previous, node)))
            record.outputs.append(self.log.ref(output))
        if made:
            self.log.add(record)
        if made and self.finds_non_finite:
            self._note_non_finite(record, outputs)

    def _note_non_finite(self, record: LoggedOp, outputs: list[Tensor]) -> None:
        if traits(record.op).name.startswith(_UNINITIALISED):
            return
        for ref, output in zip(record.outputs, outputs):
            level = worst(output) if ref else FINITE
            if ref and level != FINITE:
                ref.version.non_finite_at = _first_non_finite(record, level)
                if self.on_non_finite is not None:
                    self.on_non_finite(output, record.site)


@functools.cache
def _only_moves(op: Op) -> bool:
    """As a loader does with a batch: copying it to the device, joining it or sharing it out."""
    is_idle = traits(op).always_views or traits(op).changes_no_value or op.namespace == "c10d"
    return is_idle or traits(op).name in _MOVES or traits(op).name.startswith(_UNINITIALISED)


def site_here(op: str, step: int) -> OpSite:
    """This runs for every traced op, so it passes over the stack only once."""
    stack, module, library = [], None, None
    for frame in walk(sys._getframe(1)):
        stack.append(frame)
        code = frame.f_code
        if module is None and code.co_name == "forward":
            module = frame.f_locals.get("self")
        if is_user_file(code.co_filename):
            if is_compiled(stack):
                break
            return OpSite(op, code.co_filename, frame.f_lineno, step, False, library, module)
        if library is None and is_library_file(code.co_filename):
            library = code.co_filename, frame.f_lineno, code.co_name
    return OpSite(op, None, 0, step)


_OPAQUE = object()


def _flat(arguments: dict[str, Any]) -> list[Any]:
    return [item for v in arguments.values() for item in (v if isinstance(v, list) else [v])]


def _entry(arguments: dict[str, Any], k: int) -> dict[str, Any]:
    """A foreach op's arguments for its k-th tensor alone."""
    return {n: v[k : k + 1] if isinstance(v, (list, tuple)) else v for n, v in arguments.items()}


def _new_version(record: LoggedOp, output: Tensor, previous: Version, node: int | None) -> Version:
    read = [ref.version for _, ref in read_inputs(record.op, record.arguments)]
    data = [ref.version for ref in data_inputs(record.op, record.arguments)]
    if output.numel() * output.element_size() < output.untyped_storage().nbytes():
        read.append(previous)  # the rest of the storage stays as it was
        data.append(previous)
    return Version(
        writer=weakref.ref(record),
        weight=previous.weight,
        from_batch=not previous.weight and any(version.from_batch for version in read),
        through_weights=previous.weight or any(version.through_weights for version in data),
        node=node,
    )


def _first_non_finite(record: LoggedOp, level: int) -> OpSite | None:
    """Judged by whole tensors. None for a mask's -inf, and for what went bad before the trace."""
    inputs = data_inputs(record.op, record.arguments)
    inherited = next(
        (ref.version.non_finite_at for ref in inputs if ref.version.non_finite_at), None
    )
    if inherited is not None or any(ref.lost for ref in inputs):
        return inherited
    levels = [worst(ref.tensor()) for ref in inputs]
    levels += [severity(item) for item in _flat(record.arguments) if isinstance(item, float)]
    return record.site if max(levels, default=FINITE) < level else None


def _budget() -> int:
    asked = os.environ.get(BUDGET_VARIABLE, "")
    return (int(asked) if asked.isdecimal() else DEFAULT_BUDGET_MB) * 2**20
