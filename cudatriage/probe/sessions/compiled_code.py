"""What a session does about a call of a compiled graph: keep its integers, and judge them.

They are judged before the launch wherever other ops are checked too. Under `watch` that is only
for an unusual batch, and the rest are judged after a crash.

A bad lookup is explained by running the graph's integer ops again under a tracer. The copy of an
input that equals a batch's field stands for that field, so the trace leads to the sample. After a
graph break, an input that equals an earlier graph's output is replaced by it, so the trace leads
on through that graph too.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import os
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .. import torch_compat
from ..checks.checker import Enforcement, call_checked
from ..checks.graph_check import BadLookup, GraphCheck
from ..checks.violation import Call, CallSite, Violation
from ..context.job_objects import JobObjects
from ..context.names import path_in_models, running_modules
from ..context.stack import (
    LiveFrames,
    is_library_file,
    is_user,
    is_user_file,
    job_stack,
    source_line,
    walk,
)
from ..explain.batch_layout import find_arrival
from ..explain.call_site import call_site_at
from ..explain.investigation import Investigation, investigate
from ..explain.limit.limit_path import LimitStart
from ..explain.lookup import JobHistory
from ..history.batches import Batches
from ..history.op_log import Geometry, OpLog, OpSite
from ..history.op_traits import traits
from ..history.pinned_memory import CopyRing, QueuedCopy
from ..history.tracer import Tracer
from ..hooks.graphs import Graph, GraphCall, GraphNode, Outline
from ..protocol.debug_log import tolerated
from ..protocol.pinpoint import Frame
from ..tensors import equal, is_dense, map_arguments, whole_storage
from ..thread_state import run_apart, unobserved

MOST_JUDGED_LATE, MOST_LISTED = 32, 5
MOST_EARLIER_CALLS = 16
MOST_CALLS = 256
LARGEST_BYTES, RING_BYTES = 2**21, 2**25


@dataclass
class KeptCall:
    graph: Graph
    # A number, or a shape, or for an integer tensor its flat copy and how it lies in that.
    kept: list[Any]
    caller: OpSite  # the user's line that called the compiled code
    last_batch: int  # the serial of the latest one then
    tables: dict[GraphNode, weakref.ref[Tensor]]  # the inputs that a lookup may read
    queued: list[QueuedCopy]  # those of its copies that were not waited for

    def inputs(self) -> list[Any]:
        """Fresh copies, as the graph may write to its inputs."""
        return [
            each.geometry.view(each.flat.clone()) if isinstance(each, _Copy) else each
            for each in self.kept
        ]


class _Copy(NamedTuple):
    flat: Tensor
    geometry: Geometry


class GraphInputs:
    """Copies of the integers that the latest graphs were called with, made with no wait."""

    def __init__(self) -> None:
        self.ring = CopyRing(RING_BYTES)
        self._calls: collections.deque[KeptCall] = collections.deque(maxlen=MOST_CALLS)

    def add(self, call: GraphCall, caller: OpSite, last_batch: int, *, waits: bool) -> KeptCall:
        kept = KeptCall(call.graph, [None] * len(call.args), caller, last_batch, {}, [])
        for position, node in call.graph.telling:
            value = call.args[position]
            if not isinstance(value, Tensor):
                kept.kept[position] = value if isinstance(value, int) else None
                continue
            if node in call.graph.tables:
                kept.tables[node] = weakref.ref(value)
            if node.has_integers and is_dense(value) and 0 < value.nbytes <= LARGEST_BYTES:
                kept.kept[position] = self._copy(value, kept.queued, waits)
            elif isinstance(node.result, Outline):
                kept.kept[position] = value.shape
        self._calls.append(kept)
        return kept

    def _copy(self, tensor: Tensor, queued: list[QueuedCopy], waits: bool) -> _Copy:
        # A view's whole storage is what can be matched to a batch.
        size = tensor.untyped_storage().nbytes()
        if size > LARGEST_BYTES:
            tensor = tensor.clone()
        is_whole = size == tensor.nbytes and tensor.is_contiguous()
        flat, geometry = tensor if is_whole else whole_storage(tensor), Geometry.of(tensor)
        if waits or flat.is_cpu:
            return _Copy(flat.to("cpu", copy=True), geometry)
        queued.append(self.ring.add(flat))
        return _Copy(queued[-1].tensor, geometry)

    def landed(self) -> list[KeptCall]:
        """The calls whose copies can all be read, oldest first."""
        return [call for call in list(self._calls) if all(map(self.ring.holds, call.queued))]


class CompiledCode:
    def __init__(self, history: JobHistory, note: Callable[[str], None]) -> None:
        self.inputs = GraphInputs()
        self._history, self._note = history, note
        self._is_off = False

    def look_at(self, call: GraphCall, enforcement: Enforcement) -> Callable[[], None] | None:
        """Gives what is to be done about a bad lookup, if there is one."""
        # An audit puts in stand-ins, which a compiled kernel would never see.
        if self._is_off or call_checked.has_subscribers:
            return None
        self._is_off = True  # for good, if anything below raises
        history, is_judged = self._history, enforcement.defer is None
        recent, step = history.batches.recent, history.training.steps
        last_batch = recent[-1].serial if recent else -1
        kept = self.inputs.add(call, _caller(step), last_batch, waits=is_judged)
        is_wrong = is_judged and is_bad(kept)
        self._is_off = False
        return (lambda: self._stop(call, kept, enforcement)) if is_wrong else None

    def _stop(self, call: GraphCall, kept: KeptCall, enforcement: Enforcement) -> None:
        history, stack = self._history, job_stack()
        found: list[tuple[Violation, OpLog]] = []
        run_apart(lambda: found.append(self._trace(kept, stack)), "trace a graph", self._note)
        for violation, log in found:
            policy = enforcement.policy_for(Call(violation.call.name, call.args, {}), stack)
            if policy is not None:
                before = history.log, history.traced_since
                history.log, history.traced_since = log, kept.caller.step
                try:
                    with unobserved():
                        policy.handle(violation)
                finally:
                    history.log, history.traced_since = before

    def _trace(self, kept: KeptCall, stack: LiveFrames) -> tuple[Violation, OpLog]:
        calls = self.inputs.landed()
        calls = calls[: next(n for n, each in enumerate(calls) if each is kept) + 1]
        return trace_lookup(calls, self._history.batches, stack, self._note)

    def look_back(self, stack: LiveFrames) -> Investigation | None:
        """After a crash, find a bad lookup among the last calls that the device reached."""
        kept = next(filter(is_bad, self.inputs.landed()[-MOST_JUDGED_LATE:]), None)
        if kept is None:
            return None
        violation, log = self._trace(kept, stack)
        history = self._history.as_of(kept.last_batch)
        history.log, history.traced_since = log, kept.caller.step
        work = investigate(violation, history, self._note, None)
        work.facts.from_copy = True
        return work

    def about_unchecked(self) -> str:
        """Names the lookups that could not be judged. It is for when `look_back` found nothing."""
        places: dict[str, None] = {}
        for kept in {
            each.graph: each for each in self.inputs.landed()[-MOST_JUDGED_LATE:]
        }.values():
            check = GraphCheck(kept.graph)
            check.run(kept.inputs())
            for node, op, needs in check.unchecked:
                site = site_of(node, kept, op)
                file, line = site.library[:2] if site.library else (site.file or "", site.line)
                places[f"{op} at {os.path.basename(file)}:{line}, which needs {needs}"] = None
        if not places:
            return ""
        return (
            " In compiled code, the value of an index that is made from floats or by chance is "
            f"unknown. The candidates: {'; '.join(list(places)[:MOST_LISTED])}. "
            "`cudatriage run` runs them eagerly, and finds it."
        )


def _caller(step: int) -> OpSite:
    frame = next(filter(is_user, walk(sys._getframe(1))), None)
    return OpSite("", frame and frame.f_code.co_filename, frame.f_lineno if frame else 0, step)


def is_bad(call: KeptCall) -> bool:
    try:
        GraphCheck(call.graph).run(call.inputs())
    except BadLookup:
        return True
    return False


def site_of(node: GraphNode, call: KeptCall, op: str) -> OpSite:
    """The deepest line of the user's in the node, or else the one that called the graph."""
    users = [place for place in node.places if is_user_file(place[0])]
    inner = node.places[node.places.index(users[-1]) :] if users else node.places
    library = next((place for place in reversed(inner) if is_library_file(place[0])), None)
    file, line = users[-1][:2] if users else (call.caller.file, call.caller.line)
    return OpSite(op, file, line, call.caller.step, library=library)


def trace_lookup(
    calls: Sequence[KeptCall], batches: Batches, stack: LiveFrames, note: Callable[[str], None]
) -> tuple[Violation, OpLog]:
    """The last of `calls` has a bad lookup. Gives that, and the log of the ops that led to it."""
    last = calls[-1]
    tracer = Tracer(lambda: last.caller.step, note, "small")
    moment = last.caller.step, last.last_batch
    same_step = [each for each in calls if (each.caller.step, each.last_batch) == moment]
    made: list[Tensor] = []
    for call in same_step[-MOST_EARLIER_CALLS:]:

        def run_op(node: GraphNode, op: Any, *arguments: Any, call: KeptCall = call) -> Any:
            return tracer.run(op, arguments[0], arguments[1], site_of(node, call, traits(op).name))

        inputs = [_traced(each, made, batches, call, tracer.log) for each in call.inputs()]
        try:
            made += GraphCheck(call.graph, run_op).run(inputs)
        except BadLookup as bad:
            return _violation(bad, call, stack), tracer.log
    raise RuntimeError("the lookup did not fail again")


def _traced(value: Any, made: list[Tensor], batches: Batches, call: KeptCall, log: OpLog) -> Any:
    if not isinstance(value, Tensor):
        return value
    arrival = find_arrival(value, (0,) * value.dim(), batches, call.last_batch)
    values = arrival.field.values() if arrival else None
    if arrival is None or values is None or values.dtype is not value.dtype:
        alike = [each for each in made if each.dtype is value.dtype and equal(each, value)]
        return alike[0] if len(alike) == 1 and value.numel() > 1 else value
    whole, field = whole_storage(value).view(values.shape), copy.copy(arrival.field)
    field.delivered = weakref.ref(whole)
    log.add_batch(dataclasses.replace(arrival.batch, fields=[field]), None)
    return value


def _violation(bad: BadLookup, call: KeptCall, stack: LiveFrames) -> Violation:
    job = JobObjects.of(stack, running_modules(stack))
    site = call_site_at(site_of(bad.node, call, bad.call.name), job)
    site.frames = tuple(
        Frame(file, line, name, source_line(file, line), is_user_file(file))
        for file, line, name in bad.node.places
    )
    site.variable = _variable(bad, site.user_frame.code if site.user_frame else None)
    # An old compiler may take the hooks off every optimizer, so no step is counted.
    site.step = site.step or (0 if torch_compat.VERSION >= (2, 4) else None)
    with tolerated("find the module of a compiled lookup"):
        _add_module(site, bad, call)
    args, kwargs = map_arguments(_filled, bad.call.args, bad.call.kwargs)
    return Violation(dataclasses.replace(bad.call, args=args, kwargs=kwargs), bad.need, site)


def _add_module(site: CallSite, bad: BadLookup, call: KeptCall) -> None:
    """The module is the one that holds the table: a graph knows only its path from `self`."""
    given = [each for each in bad.node.args if isinstance(each, GraphNode)]
    tables = [call.tables[each]() for each in given if each in call.tables]
    models = [
        each
        for each in (*site.objects.modules, *site.objects.variables.values())
        if isinstance(each, Module)
    ]
    holders = {
        id(module): module
        for model in models
        for module in model.modules()
        if module is bad.node.target or any(_holds(module, table) for table in tables)
    }
    lookups = [each for each in holders.values() if not isinstance(each, torch.nn.Linear)]
    if len(lookups) == 1:  # a language model's head may share the table
        site.module, site.objects.modules = (
            path_in_models(lookups[0], models),
            [*site.objects.modules[:1], *lookups],
        )
        site.module_classes = tuple(type(each).__name__ for each in site.objects.modules)
        site.indexes_table = True
    table = next((each for each in tables if each is not None and each.is_floating_point()), None)
    if table is not None:
        site.limit_start = LimitStart.of(bad.need, table, [], None)


def _holds(module: Module, table: Tensor | None) -> bool:
    own = (
        *torch_compat.module_parameters(module).values(),
        *torch_compat.module_buffers(module).values(),
    )
    return table is not None and any(each is table for each in own)


def _variable(bad: BadLookup, code: str | None) -> str | None:
    """Dynamo names a result after its variable, and an input `l_name_`."""
    indices = [each for each in bad.node.args if isinstance(each, GraphNode) and each.has_integers]
    name = re.sub(r"^[lL]_(\w+)_$|_\d+$", r"\1", indices[0].name) if len(indices) == 1 else None
    return name if name and re.search(rf"(?<![\w.]){name}\b(?![.(\[])", code or "") else None


def _filled(value: Any) -> Any:
    """A capsule needs a tensor that it can copy. One element stands for all of them."""
    if isinstance(value, Tensor) and value.is_meta:
        return torch.zeros((), dtype=value.dtype, device="cpu").expand(value.shape)
    return value
