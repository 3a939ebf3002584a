"""Records the job's ops in the op log. `TraceWindow` decides when it runs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import torch_compat
from ..checks.checker import is_capturing
from ..hooks.every_op import EveryOpMode
from ..tensors import FINITE, is_dense, map_arguments, severity, tensors_in, worst
from ..thread_state import state
from ..torch_compat import Op
from .batches import Batch
from .op_log import (
    OPAQUE,
    Geometry,
    Lineage,
    LoggedOp,
    Maker,
    OpLog,
    OpSite,
    Ref,
    Version,
    items_in,
    refs_in,
    set_maker,
)
from .op_sites import ForwardSites, NumpyFaults, site_here
from .op_traits import data_inputs, outputs_of, read_inputs, traits

BUDGET_VARIABLE = "CUDATRIAGE_TRACE_MB"
DEFAULT_BUDGET_MB = 1024
SMALL_BUDGET, LARGEST_WHEN_SMALL = 2**26, 2**22  # bytes
LARGEST_CONSTANT = 2**22  # elements; a larger tensor that no logged op made counts as a weight
# Whose values the log keeps. With "small" it cannot run the device out of memory, and "constants"
# is enough for recipes.
Kept = Literal["all", "small", "constants"]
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
        self, step: Callable[[], int], note: Callable[[str], None], kept: Kept = "all"
    ) -> None:
        self.log = _new_log(kept)
        self.finds_non_finite = kept == "all"  # in every output, which waits for the device
        self.most_ops = math.inf
        self.has_computed = False  # it has seen an op that does more than move a batch
        self.on_stop: Callable[[], None] = lambda: None  # called as it stops by itself
        self.on_capture: Callable[[], None] = lambda: None  # for each op in a CUDA graph
        self.on_op: Callable[[Op, dict[str, Any]], None] | None = None  # before it runs
        self.on_entry: Callable[[Tensor, Version], None] = lambda *_: None  # from Python or NumPy
        self._mode = self._new_mode()
        self.active = True
        self.on_non_finite: Callable[[Tensor, OpSite], None] | None = None
        self._step, self._note = step, note
        self._lock = threading.RLock()
        self._forward_sites = ForwardSites()
        self._numpy = NumpyFaults(lambda name: site_here(name, step()))

    def _new_mode(self) -> EveryOpMode:
        return EveryOpMode(self.run, self._is_wanted)

    def _is_wanted(self) -> bool:
        """Tracing reads values back, which would break the capture of a CUDA graph."""
        if self.active and is_capturing():
            self.on_capture()
            return False
        return self.active

    def _replace_lock(self) -> None:
        self._lock = threading.RLock()  # the thread that held it is not in the forked child

    def start(self) -> None:
        """Trace this thread, and every new one, for the rest of the process."""
        if self.finds_non_finite:
            self._numpy.listen()
        self._cover_new_threads()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._replace_lock)
        contextlib.ExitStack().enter_context(self._new_mode())

    def resume(self) -> None:
        """Trace this thread, but not beneath a mode of the job's, whose exit would remove ours."""
        if not torch_compat.dispatch_modes():
            self._numpy.listen()
            self._mode.__enter__()

    def pause(self) -> bool:
        """Stop tracing this thread. False where ours must stay, beneath a mode of the job's."""
        modes = torch_compat.dispatch_modes()
        if modes and modes[-1] is self._mode:
            self._numpy.stop()
            self._mode.__exit__(None, None, None)
        return self._mode not in modes[:-1]

    def tag(self, batch: Batch, owner: Any = None) -> None:
        with self._lock:
            self.log.add_batch(batch, owner)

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
        """Run an op and record it. `site` is for one that is run again, away from its line."""
        # Half of all ops are views. Those of activations need only a line for their gradients.
        is_view = traits(op).always_views and not self.finds_non_finite
        if is_view and self._safely(self._skips_view, op, args):
            return op(*args, **kwargs)
        if self.log.only_constants and self._safely(self._is_update, op, args):
            result = op(*args, **kwargs)
            self._safely(self._mark_gradients, op, result)
            return result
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

    def _is_update(self, op: Op, args: tuple[Any, ...]) -> bool:
        """Whether an op is part of backward, or an optimizer's work on a weight and its state."""
        if torch_compat.backward_pass_id() != -1:
            return True
        tensors = list(tensors_in(args, {})) if state.open_steps else []
        if not tensors or torch.is_grad_enabled() or not all(map(is_dense, tensors)):
            return False
        return all(self._version_of(each).lineage == OPAQUE for each in tensors)

    def _mark_gradients(self, op: Op, result: Any) -> None:
        """No recipe passes through an update, so its results need only be known as opaque."""
        for tensor in filter(is_dense, tensors_in((result,), {})):
            version = self.log.version(tensor)
            if version.writer is None and not version.from_batch and not version.makers:
                version.lineage, version.through_weights = OPAQUE, True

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
        return self._version_of(args[0]).through_weights

    def _before(self, op: Op, given: dict[str, Any]) -> dict[str, Any]:
        self._forward_sites.label_nodes()
        arguments = map_arguments(self._logged, (), given)[1]
        if self.on_op is not None:
            self.on_op(op, given)
        if not traits(op).changes_no_value:
            written = refs_in({name: arguments.get(name) for name in traits(op).written})
            for contents in {ref.contents for _, ref in written}:
                contents.freeze()
        return arguments

    def _logged(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return self.ref(value) if is_dense(value) else _NOT_LOGGED

    def ref(self, tensor: Tensor, *, with_bytes: bool = True) -> Ref:
        """Refer to a dense tensor as it is now."""
        with self._lock:
            self._version_of(tensor)
            return self.log.ref(tensor, with_bytes=with_bytes)

    def _version_of(self, tensor: Tensor) -> Version:
        """Find a tensor's version, and mark it if the tensor is a weight or acts as one."""
        version = self.log.version(tensor)
        if isinstance(tensor, torch.nn.Parameter):
            version.weight = version.through_weights = True
            version.from_batch, version.lineage = False, OPAQUE
        is_unseen = version.writer is None and not version.from_batch
        if is_unseen and (tensor.requires_grad or tensor.numel() > LARGEST_CONSTANT):
            version.lineage = OPAQUE
        return version

    def _after(self, op: Op, call: _Call, site: OpSite | None) -> None:
        _, given, arguments, result, _ = call
        site, node = (site, None) if site else self._site(call)
        if traits(op).name == "lift_fresh" and is_dense(result):
            version = self.log.version(result)
            version.entered, version.numpy_fault = site, self._numpy.behind(site)
            self.on_entry(result, version)
        elif traits(op).per_tensor:
            # The first argument may be a number, as in `_foreach_pow(beta, steps)`.
            for k in range(len(next(v for v in arguments.values() if isinstance(v, list)))):
                entry = _entry(given, k), _entry(arguments, k), result and result[k : k + 1]
                self._record(_Call(op, *entry, call.had_stand_in), site, node)
        else:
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
        complete = not any(item is _NOT_LOGGED for _, item in items_in(arguments))
        record = LoggedOp(op, arguments, [], site, complete, call.had_stand_in)
        inputs = [ref for _, ref in refs]
        made: set[Version] = set()
        for position, output in enumerate(outputs):
            previous = self.log.version(output) if is_dense(output) else None
            if previous is None:
                record.outputs.append(None)
                continue
            is_view = previous in aliased or traits(op).changes_no_value
            if not is_view and previous not in made:
                made.add(self.log.renew(output, _new_version(record, output, previous, node)))
            self._set_maker(record, position, output, inputs)
            record.outputs.append(None if is_view else self.log.ref(output))
        if type(call.result) is int and len(inputs) == 1 and inputs[0].maker:
            record.number = call.result
        is_weightless = bool(record.returned) or record.number is not None
        is_weightless |= any(not version.through_weights for version in made)
        if made or is_weightless:
            self.log.add(record, is_weightless=is_weightless)
        if made and self.finds_non_finite:
            self._note_non_finite(record, outputs)

    def _set_maker(
        self, record: LoggedOp, position: int, output: Tensor, inputs: list[Ref]
    ) -> None:
        """Make the record the Maker of an output, unless that is an input handed back."""
        version = self.log.version(output)
        if version.through_weights:
            return
        geometry, known = Geometry.of(output), version.makers.get(id(output))
        if any(ref.maker is known and ref.geometry == geometry for ref in inputs if known):
            return
        viewed = next((ref.maker for ref in inputs if ref.version is version), None)
        maker = Maker(geometry, weakref.ref(record), position, viewed.delivered if viewed else None)
        set_maker(version.makers, output, maker)
        record.returned.append(self.log.ref(output, with_bytes=False))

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
    """Whether the op only copies, joins or shares out tensors, as a loader does with a batch."""
    is_idle = traits(op).always_views or traits(op).changes_no_value or op.namespace == "c10d"
    return is_idle or traits(op).name in _MOVES or traits(op).name.startswith(_UNINITIALISED)


_NOT_LOGGED = object()  # in place of a sparse tensor, say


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
        lineage=OPAQUE if previous.weight or node is not None else _lineage(record, output),
        makers=previous.makers,
    )


def _lineage(record: LoggedOp, output: Tensor) -> Lineage:
    """Work out an output's lineage from those of the op's inputs.

    `labels[best]` carries labels, even if the model chose `best`, and `labels[mask]` does not carry
    the mask. `x * weights` carries no x.
    """
    batches, fields = set[Batch](), set[Any]()
    by_kind: dict[bool, set[Any]] = {}  # what the masks carry, and what the other inputs do
    is_opaque = traits(record.op).random or not (traits(record.op).rerunnable and record.complete)
    is_model_made = False
    for _, ref in refs_in(record.arguments):
        lineage, dtype = ref.lineage, ref.geometry.dtype
        batches.update(filter(None, [lineage.batch]))
        fields |= lineage.fields
        is_mask = dtype is torch.bool and output.dtype is not torch.bool
        by_kind.setdefault(is_mask, set()).update(lineage.carried)
        is_opaque |= lineage.is_opaque
        is_model_made |= dtype.is_floating_point and lineage.is_opaque and not lineage.carried
    carried = by_kind.get(False, by_kind.get(True, ()))
    return Lineage(
        max(batches, key=lambda batch: batch.serial, default=None),
        frozenset(fields),
        frozenset(() if is_model_made and output.is_floating_point() else carried),
        is_opaque or len(batches) > 1,
    )


def _first_non_finite(record: LoggedOp, level: int) -> OpSite | None:
    """Find where an output first became non-finite, judging by whole tensors.

    None for a mask's -inf, and for what went bad before the trace began.
    """
    inputs = data_inputs(record.op, record.arguments)
    inherited = next(
        (ref.version.non_finite_at for ref in inputs if ref.version.non_finite_at), None
    )
    if inherited is not None or any(ref.lost for ref in inputs):
        return inherited
    levels = [worst(ref.tensor()) for ref in inputs]
    levels += [severity(item) for _, item in items_in(record.arguments) if isinstance(item, float)]
    return record.site if max(levels, default=FINITE) < level else None


def _new_log(kept: Kept) -> OpLog:
    if kept == "small":
        return OpLog(SMALL_BUDGET, LARGEST_WHEN_SMALL)
    if kept == "constants":
        return OpLog(4 * SMALL_BUDGET, 8 * LARGEST_CONSTANT, only_constants=True)
    asked = os.environ.get(BUDGET_VARIABLE, "")
    return OpLog((int(asked) if asked.isdecimal() else DEFAULT_BUDGET_MB) * 2**20)
