"""Works out how the job makes a checked argument from its data, for the census to do likewise.

The best plan is a recipe that is cut from the op log. Where there is none, the bad element shows
the way. Say that the model chooses some rows of a table, whose last column holds the class:

    rows = batch.cuda()
    classes = rows[matched][:, 4].long() - 1

No recipe can pass through `matched`. But the element's way back leads to `rows`, which has one, and
each later op only chose rows, took a column or worked on each element alone. So the plan is that
recipe, then the column, the cast and the shift.

A job with no loader gets the same treatment, from the tensor that it keeps its data in.
"""

from __future__ import annotations

import ast
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Optional

import torch
from torch import Tensor

from ..checks.requirement import Requirement
from ..checks.violation import CallSite
from ..context.job_objects import is_a
from ..context.stack import nodes_around
from ..data.datasets import LoaderParts
from ..data.row_search import in_arrays
from ..history.batches import Batch
from ..history.field_ranges import is_integer
from ..history.op_log import Geometry, LoggedOp, OpLog, OpSite, Ref, refs_in
from ..history.op_traits import chooses, traits
from ..protocol.census import JobConstant, Shift
from ..protocol.pinpoint import Frame
from ..scan.cutting import Cutter
from ..scan.recipe import Argument, Input, Step, StepOutput
from ..tensors import Index, Path, equal, first_true, is_dense, leaves, whole_storage
from .batch_layout import Arrival
from .input_elements import Element
from .lookup import JobHistory
from .value_path import whole_way

Way = list[tuple[Element, Optional[LoggedOp]]]
STORED: Path = ()  # the one field of a recipe that starts at a stored tensor
_FILL_WHOLLY = ("full", "full_like", "fill", "ones_like", "zeros_like")
_ONLY_PLACE = frozenset("cat stack repeat clone copy pin_memory".split())
MOST_PARTS = 6
_LOOPS = (ast.For, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass
class Stored:
    """The tensor in which a job with no loader keeps its data, with a row for each sample."""

    name: str
    tensor: Tensor
    rows: Tensor | None = None  # those that the job takes, where a lasting index says so


@dataclass
class CensusPlan:
    argument: Argument
    source: Batch | Stored
    # The field as it was delivered, for where the job also writes to fixed places in the batch.
    fallback: Argument | None = None
    sampler: Any = None  # the batch's
    earlier: Sequence[LoaderParts] = ()  # the datasets that the job's loaders have read so far
    constants: tuple[JobConstant, ...] | None = None
    shifts: tuple[Shift, ...] | None = None


def plan_census(
    op: str,
    need: Requirement,
    operand: Any,
    site: CallSite,
    history: JobHistory,
    batch: Batch | None,
    arrival: Arrival | None,
) -> CensusPlan | None:
    """Make a plan now, before the job can change the log. `batch` is the one in use, if known."""
    log = history.log_with_values or OpLog(0)
    ref, way = log.ref(need.tensor), whole_way(log, need.tensor, first_true(need.bad))
    batch = ref.lineage.batch or batch
    if batch is None:
        plan = _from_stored(need, way, log, site)
    else:
        plan = _from_log(op, need, operand, way, log, batch) or _from_field(need, arrival)
    if plan is None:
        return None
    is_filled = any(traits(op.op).name in _FILL_WHOLLY for _, op in way if op)
    if is_filled and need.tensor.min() == need.tensor.max():
        return None  # the step has written all of it, so it tells nothing about any sample
    if isinstance(plan.source, Batch):
        plan.sampler, plan.earlier = plan.source.sampler(), list(history.batches.sources)
    if arrival and plan.shifts == () and not plan.argument.limit and _is_copy(need, arrival, way):
        plan.fallback = _input(arrival.field.path, need)
    own = history.constants.read(log).get(ref.version, []) if history.log_with_values else []
    if history.constants.has_read_a_log:
        plan.constants = history.constants.of(plan.argument.reads, own)
    return plan


def _is_copy(need: Requirement, arrival: Arrival, way: Way) -> bool:
    """Whether the argument is all of an integer field, and the bad element was only copied."""
    values = arrival.field.values()
    is_whole = values is not None and is_integer(values) and values.numel() == need.tensor.numel()
    return is_whole and all(traits(op.op).name in ("to", "clone") for _, op in way if op)


def _from_log(
    op: str, need: Requirement, operand: Any, way: Way, log: OpLog, batch: Batch
) -> CensusPlan | None:
    if not batch.indices or not log.has_batch(batch):
        return None
    cutter = Cutter(log, batch, len(batch.indices))
    counts_classes = need.family == "class-target" or op == "one_hot"
    has_operand = isinstance(operand, Tensor) and is_dense(operand) and not counts_classes
    for at, (element, _) in enumerate(way):
        argument = cutter.cut(element.ref, op, need, log.ref(operand) if has_operand else None)
        if argument is not None:
            argument = _along(argument, way[: at + 1])
            shifts = shifts_along(way) if reaches_batch(way) else None
            return CensusPlan(argument, batch, shifts=shifts) if argument else None
    return None


def _from_field(need: Requirement, arrival: Arrival | None) -> CensusPlan | None:
    """For an argument that is a copy of a batch's field, or a part of one, with no ops to go by."""
    values = arrival.field.values() if arrival else None
    if arrival is None or values is None or not equal(values.flatten(), whole_storage(need.tensor)):
        return None
    whole = Geometry.of(torch.empty(values.shape, device="meta"))
    has_rows = values.dim() > 1 or values.shape == (len(arrival.batch.indices or ()),)
    argument = _input(arrival.field.path, need)
    argument = _then(argument, "aten._to_copy.default", dtype=need.tensor.dtype)
    narrowed = _narrowed(argument, whole, Geometry.of(need.tensor), int(has_rows))
    return CensusPlan(narrowed, arrival.batch, shifts=()) if narrowed else None


def _from_stored(need: Requirement, way: Way, log: OpLog, site: CallSite) -> CensusPlan | None:
    lasting = dict(_lasting_values(site))
    tensors = {name: each for name, each in lasting.items() if isinstance(each, Tensor)}

    def holder(ref: Ref) -> Stored | None:
        """The smallest that holds this one: `y_train` may be a view of `y`."""
        found = (
            Stored(name, tensor)
            for name, tensor in tensors.items()
            if log.version(tensor) is ref.version and _corners(Geometry.of(tensor), ref.geometry)
        )
        return min(found, key=lambda each: each.tensor.numel(), default=None)

    for at, (element, _) in enumerate(way):
        stored = holder(element.ref)
        if stored is None:
            continue
        whole, reader = Geometry.of(stored.tensor), way[at - 1][1] if at else None
        argument = _narrowed(_input(STORED, need), whole, element.ref.geometry, 1)
        choosers = _choosers(reader) if reader and not traits(reader.op).elementwise else []
        if len(choosers) == 1 and not choosers[0].lost:
            chooser = choosers[0].tensor()
            behind = (holder(each.ref) for each, _ in whole_way(log, chooser, (0,) * chooser.dim()))
            index = next(filter(None, behind), None)
            if index is not None and not _picks_rows(index.tensor):
                return None  # the data is that index, and what it picks from is a lookup table
            stored.rows = index.tensor if index else None
        settled = None if stored.rows is None else reader
        argument = argument and _along(argument, way[: at + 1], settled)
        return CensusPlan(argument, stored, shifts=shifts_along(way[:at])) if argument else None
    # With no ops to go by, the rows of exactly one array must be the argument's.
    found = in_arrays(need.tensor, first_true(need.bad), site.objects) if lasting else []
    if len(found) != 1 or (name := found[0][0]) not in lasting:
        return None
    tensor = tensors[name] if name in tensors else torch.from_numpy(lasting[name].astype("int64"))
    return CensusPlan(_input(STORED, need), Stored(name, tensor), shifts=())


def _picks_rows(index: Tensor) -> bool:
    """Whether it is a mask, or names each row at most once, as a split or a shuffle does."""
    return index.dim() == 1 and (index.dtype is torch.bool or len(index.unique()) == len(index))


def _input(path: Path, need: Requirement) -> Argument:
    rule = need.on(torch.empty(0, device="cpu"))
    return Argument(0, Input(path), frozenset(), (), frozenset([path]), rule)


def _then(argument: Argument, op: str, **arguments: Any) -> Argument:
    """Add an op to the end of an argument's recipe."""
    serial, given = argument.serial + 1, {"self": argument.value, **arguments}
    step = Step(
        serial, op, given, argument.needs, op.split(".")[1][-1] == "_", OpSite(op, None, 0, 0)
    )
    return dataclasses.replace(
        argument,
        serial=serial,
        value=StepOutput(serial, 0),
        needs=frozenset([serial]),
        steps=(*argument.steps, step),
    )


def _along(argument: Argument, way: Way, settled: LoggedOp | None = None) -> Argument | None:
    """Extend the recipe of the way's last element up to the op. None if some op forbids that.

    `settled` is an op whose choice of rows is already allowed for.
    """
    for (element, record), (source, _) in reversed(list(zip(way, way[1:]))):
        assert record is not None
        tensors, kind = [ref for _, ref in refs_in(record.arguments)], traits(record.op)
        if kind.elementwise and len(tensors) == 1 and "self" in record.arguments:
            left_out = ("self", "device", "pin_memory")
            others = {k: v for k, v in record.arguments.items() if k not in left_out}
            argument = _then(argument, str(record.op), **others)
        elif record is not settled and not _only_moves_rows(record, source.ref):
            return None
        made = next(filter(None, record.outputs)).geometry
        if made.shape[-1:] != source.ref.geometry.shape[-1:] and len(source.index) > 1:
            return None  # the columns have changed
        # Of a single value for each row, any part is only some of the rows.
        first = max(1, len(made.shape) - len(source.index) + 1)
        is_placed = kind.name in ("index_put", "copy")
        narrowed = argument if is_placed else _narrowed(argument, made, element.ref.geometry, first)
        if narrowed is None:
            return None
        argument = narrowed
    return argument


def _choosers(record: LoggedOp) -> list[Ref]:
    return [ref for name, ref in refs_in(record.arguments) if chooses(name, ref)]


def _only_moves_rows(record: LoggedOp, source: Ref) -> bool:
    """Whether the op may take any row of `source`, whole. A mask may be there to drop bad ones."""
    name, arguments = traits(record.op).name, record.arguments
    if name == "index_put":
        return source.version is arguments["values"].version
    if name == "index":
        (first, *others) = arguments["indices"]
        return not others and first is not None and first.geometry.dtype is not torch.bool
    if name in ("index_select", "gather"):
        return bool(arguments["dim"] % max(1, len(source.geometry.shape)) == 0)
    return name in _ONLY_PLACE


def _narrowed(argument: Argument, whole: Geometry, part: Geometry, first: int) -> Argument | None:
    """Add the slices by which `part` is a view of `whole`, in the dimensions from `first` on.

    The earlier ones run over samples. None where the part is no plain block of the whole.
    """
    if math.prod(whole.shape[first:]) == 1 or whole == part:
        return argument
    corners = _corners(whole, part)
    if corners is None:
        return None
    start, end = corners
    elements = math.prod(size for size, step in zip(part.shape, part.stride) if step)
    if math.prod(last - at + 1 for at, last in zip(start, end)) != elements:
        return None
    for dim, size in list(enumerate(whole.shape))[first:]:
        at, stop = start[dim], end[dim] + 1
        # Rows may differ in length, so a slice that leaves off just the last is counted from there.
        if (at, stop) != (0, size):
            last = stop if stop - at == 1 or stop < size - 1 else stop - size or None
            place = {"dim": dim - len(whole.shape), "start": at, "end": last}
            argument = _then(argument, "aten.slice.Tensor", **place)
    return argument


def _corners(whole: Geometry, part: Geometry) -> tuple[Index, Index] | None:
    """Where a view's first and last elements lie in a tensor, if they do."""
    start = whole.locate(part.offset)
    end = whole.locate(part.position(tuple(size - 1 for size in part.shape)))
    return None if start is None or end is None else (start, end)


def reaches_batch(way: Way) -> bool:
    element, record = way[-1]
    return record is None and element.ref.maker is not None and bool(element.ref.maker.delivered)


def shifts_along(way: Way) -> tuple[Shift, ...]:
    """The whole numbers that were added to an element on its way, in that order."""
    shifts = []
    for record in (record for _, record in reversed(way) if record is not None):
        sign = {"add": 1, "sub": -1}.get(traits(record.op).name)
        other, site = record.arguments.get("other"), record.site
        if sign and isinstance(other, (int, float)) and other and float(other).is_integer():
            amount = int(sign * other * record.arguments.get("alpha", 1))
            shifts.append(Shift(amount, site.file, site.line if site.file else None))
    return tuple(shifts)


def _lasting_values(site: CallSite) -> Iterator[tuple[str, Any]]:
    """The tensors and arrays that are older than the running loop. Any other may be a batch."""
    changing = _names_that_change([frame for frame in site.frames if frame.user])
    for name, value in site.objects.variables.items() if changing is not None else ():
        is_model = isinstance(value, (torch.nn.Module, torch.optim.Optimizer))
        # A long list has a tensor for each sample or batch. A short one may be `(x, y)`.
        is_long = isinstance(value, (list, tuple, dict)) and len(value) > MOST_PARTS
        parts: Any = [((), value)] if is_a(value, "ndarray") else leaves(value, 1)
        for path, part in () if is_model or is_long or "[" in name else parts:
            words = {*name.split("."), *path}
            if part.ndim and len(part) > 1 and words.isdisjoint(changing or ()):
                yield name + "".join(_part(value, key) for key in path), part


def _part(holder: Any, key: str | int) -> str:
    if isinstance(key, int):
        return f"[{key}]"
    return f'["{key}"]' if isinstance(holder, dict) else f".{key}"


def _names_that_change(frames: list[Frame]) -> set[str] | None:
    """The names and attributes that a running loop assigns, or a function that it has called.

    None where no loop is running. `frames` are the user's, outermost first. Where two of them use
    one name, the job's variables have the outer one's value, so only that one counts.
    """
    changing, outer, is_in_loop = set[str](), set[str](), False
    for frame in frames:
        tree, *around = nodes_around(frame.file, frame.line)
        functions = [node for node in around if isinstance(node, _FUNCTIONS)]
        if functions and is_in_loop:
            changing |= _assigned(functions[-1]) - outer
            changing |= {each.attr for each in _targets(functions[-1]) if hasattr(each, "attr")}
            continue
        scope = functions[-1].body if functions else tree.body
        statements = (each for each in scope if not isinstance(each, (*_FUNCTIONS, ast.ClassDef)))
        outer.update(*map(_assigned, [*statements, *(each.args for each in functions)]))
        for loop in (node for node in around if isinstance(node, _LOOPS)):
            changing, is_in_loop = changing | _assigned(loop), True
    return changing - {"self"} if is_in_loop else None


def _targets(block: ast.AST) -> Iterator[Any]:
    """The parameters, and the names and attributes that are assigned, whole or in part."""
    for node in ast.walk(block):
        if isinstance(node, ast.arg) or isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, ast.Subscript):
                node = node.value
            yield node


def _assigned(block: ast.AST) -> set[str]:
    words = (vars(node).get(key) for node in _targets(block) for key in ("arg", "attr", "id"))
    return set(filter(None, words))
