"""Explains a bad lookup in a compiled graph, by running its integer ops again under a tracer.

The copy of an input that equals a batch's field stands for that field, so the trace leads to the
sample. After a graph break, an input that equals an earlier graph's output is replaced by it, so
the trace leads on through that graph too.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import torch_compat
from ..checks.graph_check import BadLookup, GraphCheck
from ..checks.violation import CallSite, Violation
from ..context.job_objects import JobObjects
from ..context.names import path_in_models, running_modules
from ..context.stack import LiveFrames, is_library_file, is_user_file, source_line
from ..history.batches import Batches
from ..history.graph_inputs import KeptCall
from ..history.op_log import OpLog, OpSite
from ..history.op_traits import traits
from ..history.tracer import Tracer
from ..hooks.graphs import GraphNode
from ..protocol.debug_log import tolerated
from ..protocol.pinpoint import Frame
from ..tensors import equal, map_arguments, whole_storage
from .batch_layout import find_arrival
from .limit.limit_path import LimitStart

MOST_EARLIER_CALLS = 16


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
    place = site_of(bad.node, call, bad.call.name)
    frames = tuple(
        Frame(file, line, name, source_line(file, line), is_user_file(file))
        for file, line, name in bad.node.places
    )
    code = source_line(place.file, place.line) if place.file else None
    user_frame = Frame(place.file, place.line, None, code) if place.file else None
    # An old compiler may take the hooks off every optimizer, so no step is counted.
    step = place.step or (0 if torch_compat.VERSION >= (2, 4) else None)
    site = CallSite(user_frame, step, frames, variable=_variable(bad, code))
    site.objects = JobObjects.of(stack, running_modules(stack))
    if place.library is not None:
        site.library_frame = Frame(*place.library, source_line(*place.library[:2]), user=False)
        site.library = re.split(r"[/\\]", re.split(r"-packages.", place.library[0])[-1])[0]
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
    with contextlib.suppress(StopIteration):
        table = next(each for each in tables if each is not None and each.is_floating_point())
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
