"""Walks a bad element back through the op log, to the op that made it bad or to its batch.

Say that `cross_entropy` meets `flat[4] == -1`, after these lines:

    labels = batch.cuda()       # [[3, 1, 2], [2, 0, 1]]
    labels = labels - 1
    flat = labels.view(-1)

A view shares its storage, so `flat[4]` is the element [1, 1] that `sub` wrote. The walk asks one
question of each op: which input element did this one come from, and was that bad already? Here
the input was 0, a valid label, so `sub` is the origin, and the walk ends. Had the input been -5,
the walk would go on through the copy to the batch, and report that the value arrived bad.

input_elements.py answers that question for each kind of op. A NaN that is in the weights has a
longer path than the log holds, so the part up to the weights is walked as soon as they turn bad.
"""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Optional

import torch
from torch import Tensor

from ..context.stack import source_line
from ..history.op_log import LoggedOp, OpLog, OpSite, refs_in
from ..history.op_traits import can_rerun, data_inputs, overwritten, traits
from ..protocol.records import Measurements
from ..tensors import FINITE, INFINITE, NAN, Index, dtype_name, equal, severity
from .attribution import SampleAttribution
from .batch_layout import Arrival, Sample
from .input_elements import Element, OutputElement, finite_source, non_finite_source, reproduces

LONGEST_WALK, LONGEST_WAY = 20_000, 100
_LOOKS_UP = ("index", "index_select", "gather", "take")
_CONVERTED = re.compile(r"(?:[tT]ensor|from_numpy)\((?:\w+\.array\()?\[?([A-Za-z_][\w.]*)[\],)]")


@dataclass
class Hop:
    site: OpSite
    before: Any  # None where no one input element stands behind it
    after: Any


@dataclass
class ValuePath:
    hops: list[Hop] = field(default_factory=list)  # from the crash backwards
    origin: Hop | None = None
    sample: Sample | None = None
    arrival: Arrival | None = None  # where the value was delivered bad
    start: Element | None = None  # the element furthest back, which may be stored data
    facts: Measurements = field(default_factory=Measurements)  # only those about the trace


def trace_back(
    log: OpLog,
    tensor: Tensor,
    index: Index,
    is_bad: Callable[[float], bool] = lambda value: not math.isfinite(value),
    of_weights: ValuePath | None = None,
) -> ValuePath:
    """`of_weights` was walked when the weights went non-finite, before its ops left the log."""
    # Rerunning a random op must not use up the device's random numbers.
    devices = [tensor.device] if tensor.device.type == "cuda" else []
    with torch.random.fork_rng(devices, enabled=bool(devices)), torch.no_grad():
        return _Walk(is_bad, of_weights).back_from(Element(log.ref(tensor), index))


def whole_way(log: OpLog, tensor: Tensor, index: Index) -> list[tuple[Element, LoggedOp | None]]:
    """Follow an element back as far as the log goes, whether it was bad there yet or not.

    Gives it as each op read it, the last op first, each time with the op that had written it.
    """
    walk, way = _Walk(lambda value: True, None), list[tuple[Element, Optional[LoggedOp]]]()
    element: Element | None = Element(log.ref(tensor), index)
    as_read = element
    with torch.no_grad():
        while element is not None and as_read is not None and len(way) < LONGEST_WAY:
            writer = element.ref.version.writer
            record = writer() if writer else None
            if record is None or not can_rerun(record) or traits(record.op).random:
                return [*way, (as_read, None)]
            hops, element = len(walk.outputs), walk.back_through(record, element)
            if len(walk.outputs) > hops or element is None:  # or else it wrote beside the element
                way.append((as_read, record))
                as_read = element
    return way


def delivered_input(path: ValuePath) -> Arrival | None:
    """The element of a batch from which the origin computed the bad value, if it was one."""
    if path.origin is None or path.start is None or path.start.ref.lost:
        return None
    with torch.no_grad():
        return _Walk(lambda value: True, None).back_from(path.start).arrival


class _Walk:
    def __init__(self, is_bad: Callable[[float], bool], of_weights: ValuePath | None) -> None:
        self.is_bad, self.of_weights = is_bad, of_weights
        self.path = ValuePath()
        self.outputs: list[tuple[Element, OutputElement]] = []  # one for each hop

    def back_from(self, crashed: Element) -> ValuePath:
        element: Element | None = crashed
        while element is not None and len(self.outputs) < LONGEST_WALK:
            self.path.start = element
            element = self._step(element)
        path = self.path
        values = [crashed.value, *(hop.after for hop in path.hops)]
        if all(value is not None and severity(value) == FINITE for value in values):
            plain = not path.facts.unseen_write and not crashed.ref.version.through_weights
            path.sample = SampleAttribution().sample(crashed.ref, crashed.index) if plain else None
        return path

    def _step(self, element: Element) -> Element | None:
        """The element one op further back, or None at the end of the path."""
        version = element.ref.version
        record = version.writer() if version.writer else None
        if version.weight and self.of_weights and severity(element.value) != FINITE:
            self._end_in_weights(self.of_weights)
        elif version.writer is None:
            self._end_at_input(element)
        elif record is None or not can_rerun(record):
            self._end_coarsely(element)
        else:
            return self.back_through(record, element)
        return None

    def back_through(self, record: LoggedOp, element: Element) -> Element | None:
        geometry = element.ref.geometry
        for k, ref in enumerate(record.outputs):
            if ref is None or ref.version is not element.ref.version:
                continue
            if ref.geometry.dtype != geometry.dtype:
                return None  # the bytes were reinterpreted
            index = ref.geometry.locate(geometry.position(element.index))
            if index is not None:
                return self._source(
                    Element(ref, index), OutputElement(record, k, index, element.value)
                )
        # The op wrote elsewhere in this storage.
        earlier = overwritten(record)
        if earlier is None:
            return None
        return Element(dataclasses.replace(earlier, geometry=geometry), element.index)

    def _source(self, element: Element, output: OutputElement) -> Element | None:
        if not reproduces(output):
            self.path.facts.unseen_write = True
            return None
        finite, kind = severity(output.value) == FINITE, traits(output.record.op)
        if finite and not kind.elementwise and not kind.runs_on_host:
            return None  # it cannot be shown whether the op made the value, or only moved it
        source = finite_source(output, self.is_bad) if finite else non_finite_source(output)
        # A gradient's operands are autograd's intermediates, which the user would not know.
        before = source or (None if output.record.site.backward else _likeliest_operand(output))
        self.path.hops.append(Hop(output.record.site, before and before.value, output.value))
        self.outputs.append((element, output))
        self.path.start = before
        if finite and source is not None:
            self._note_lookup(source, output.record)
        if source is None and not finite and _is_placed_constant(output):
            self._end_at_mask()
        elif source is None:
            self._set_origin(len(self.outputs) - 1)
        return source

    def _note_lookup(self, source: Element, record: LoggedOp) -> None:
        """In `labels = table[raw]`, the bad value is the table's, and no sample holds it."""
        picked_by_batch = any(ref.version.from_batch for _, ref in refs_in(record.arguments))
        is_table = not source.ref.version.from_batch and len(source.index) == 1
        if (
            picked_by_batch
            and is_table
            and traits(record.op).name in _LOOKS_UP
            and record.site.file
        ):
            place = f"{os.path.basename(record.site.file)}:{record.site.line}"
            self.path.facts.looked_up_at, self.path.facts.table_entry = place, source.index[0]

    def _set_origin(self, hop: int) -> None:
        path, (element, output) = self.path, self.outputs[hop]
        del path.hops[hop + 1 :]
        path.origin = path.hops[hop]
        version = element.ref.version
        overflow = _is_overflow(output)
        path.facts.overflow, path.facts.origin_through_weights = overflow, version.through_weights
        path.facts.origin_from_batch = version.from_batch
        path.facts.origin_dtype = dtype_name(element.ref.geometry.dtype)
        # Numbers grow too large because of the weights, whichever sample was passing through.
        if severity(output.value) != FINITE and not (overflow and version.through_weights):
            owners = SampleAttribution(version.node)
            path.sample = owners.sample(element.ref, element.index)
            # Whatever is divided by one sample's 0 goes bad on that sample's account.
            divisor = output.operands()[1:2] if traits(output.record.op).name == "div" else []
            if path.sample is None and divisor and divisor[0].value == 0:
                path.sample = owners.sample(divisor[0].ref, divisor[0].index)

    def _end_at_mask(self) -> None:
        """An infinity put there on purpose is not the fault: the op that made NaN of it is."""
        hops = self.path.hops
        with_nan = [k for k, hop in enumerate(hops) if severity(hop.after) == NAN]
        if with_nan and severity(hops[-1].after) == INFINITE:
            self.path.facts.masked = True
            self._set_origin(with_nan[-1])
        elif hops:
            self._set_origin(len(hops) - 1)

    def _end_in_weights(self, earlier: ValuePath) -> None:
        path = self.path
        path.hops += earlier.hops
        path.origin, path.sample, path.arrival = earlier.origin, earlier.sample, earlier.arrival
        path.facts = dataclasses.replace(earlier.facts)

    def _end_at_input(self, element: Element) -> None:
        version, hops = element.ref.version, self.path.hops
        if version.deliveries:
            self._end_at_delivery(element)
        elif version.weight and severity(element.value) != FINITE:
            return  # it went bad before the trace began, so there is no origin to give
        elif element.value == -math.inf and any(severity(hop.after) == NAN for hop in hops):
            self._end_at_mask()
        elif hops and version.entered and not element.ref.geometry.shape:
            hops[-1].before = None  # a Python number, as in `labels[mask] = -1`
            self._set_origin(len(hops) - 1)
        elif version.entered:
            hops.append(Hop(dataclasses.replace(version.entered, op="tensor"), None, element.value))
            if severity(element.value) != FINITE:
                self._end_outside_torch(element, version.entered)

    def _end_outside_torch(self, element: Element, entry: OpSite) -> None:
        path, made = self.path, element.ref.version.numpy_fault
        if made is not None:
            path.hops.append(Hop(made, None, element.value))
        path.origin = path.hops[-1]
        if element.ref.version.rows:
            path.sample = SampleAttribution().sample(element.ref, element.index)
            path.facts.origin_from_batch = True
        converted = _CONVERTED.search(source_line(entry.file or "", entry.line) or "")
        place = f"element {element.ref.geometry.position(element.index)}"
        path.facts.entered_as = f"{place} of {converted[1] if converted else 'an array'}"
        path.facts.entered_at = f"{os.path.basename(entry.file or '')}:{entry.line}"

    def _end_at_delivery(self, element: Element) -> None:
        position = element.ref.geometry.position(element.index)
        for batch, delivered, geometry in element.ref.version.deliveries:
            index = geometry.locate(position)
            if index is None:
                continue
            values = delivered.values()
            if values is not None and not equal(
                values, geometry.view(element.ref.storage_elements())
            ):
                self.path.facts.unseen_write = True
                return
            self.path.sample = SampleAttribution().sample(element.ref, element.index)
            self.path.arrival = Arrival(batch, delivered, element.value, self.path.sample, index)

    def _end_coarsely(self, element: Element) -> None:
        non_finite_at = element.ref.version.non_finite_at
        self.path.facts.coarse = True
        if non_finite_at is not None and severity(element.value) != FINITE:
            self.path.origin = Hop(non_finite_at, None, None)
            self.path.hops.append(self.path.origin)


def _likeliest_operand(output: OutputElement) -> Element | None:
    """The operand to show as "before": the divisor of a division by zero, else the first."""
    operands = output.operands()
    zeros = [each for each in operands if each.value == 0 and severity(output.value) != FINITE]
    return next(iter(zeros + operands), None)


def _is_placed_constant(output: OutputElement) -> bool:
    values = output.record.arguments.values()
    return any(isinstance(value, float) and value == output.value for value in values)


def _is_overflow(output: OutputElement) -> bool:
    """The result was too large for its dtype, as opposed to undefined, like log(0) or sqrt(-1)."""
    if severity(output.value) == FINITE:
        return False
    if traits(output.record.op).elementwise:
        operands = [each.value for each in output.operands()]
        undefined = traits(output.record.op).name in ("atanh", "logit", "log1p")
        return not undefined and severity(output.value) == INFINITE and 0 not in operands
    if severity(output.value) == INFINITE:
        return True
    # A sum of terms that overflowed both ways is NaN.
    inputs = [ref.tensor() for ref in data_inputs(output.record.op, output.record.arguments)]
    return any(
        float(each.nan_to_num(0, 0, 0).abs().max()) > torch.finfo(each.dtype).max ** 0.25
        for each in inputs
        if each.is_floating_point() and each.numel()
    )
