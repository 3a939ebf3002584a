"""One step back: which element of which input gave an op's output element its bad value."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from ..history.op_log import LoggedOp, Ref
from ..history.op_traits import data_inputs, rerun, traits
from ..tensors import FINITE, Index, first_true, severity, unravel, worst

_PICKS_AN_OPERAND = ("where", "masked_fill", "maximum", "minimum", "max", "min")
_KEEPS_THE_UNIT = ("to", "add", "sub", "floor", "ceil", "round", "trunc", "clamp", "clamp_max")
_FIRST_LABEL = 2**40  # far from any constant that an op could pad or fill with


@dataclass(frozen=True)
class Element:
    ref: Ref
    index: Index

    @property
    def value(self) -> Any:
        return self.ref.tensor()[self.index].item()


@dataclass(frozen=True)
class OutputElement:
    """An element of one of a record's outputs."""

    record: LoggedOp
    position: int
    index: Index
    value: Any

    def after_rerun(self, substitutes: dict[Ref, Tensor], *, on_host: bool) -> Any:
        return rerun(self.record, substitutes, on_host=on_host)[self.position][self.index].item()

    def operands(self) -> list[Element]:
        """The elements that an elementwise op computed this one from."""
        if not traits(self.record.op).elementwise:
            return []
        return [
            Element(ref, _broadcast(self.index, ref.geometry.shape))
            for ref in data_inputs(self.record.op, self.record.arguments)
        ]


def _broadcast(index: Index, shape: tuple[int, ...]) -> Index:
    tail = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else i for i, size in zip(tail, shape))


def reproduces(output: OutputElement) -> bool:
    """False where something that the trace cannot see, such as NumPy, wrote the value."""
    if traits(output.record.op).random:
        return True
    again = output.after_rerun({}, on_host=False)
    if severity(again) != FINITE or severity(output.value) != FINITE:
        return severity(again) == severity(output.value)
    return math.isclose(again, output.value, rel_tol=1e-2 if isinstance(again, float) else 0)


def non_finite_source(output: OutputElement) -> Element | None:
    """A non-finite input element that this one depends on. None where it arose here."""
    if traits(output.record.op).elementwise:
        operands = [each for each in output.operands() if severity(each.value) != FINITE]
        return max(operands, key=lambda e: (severity(e.value), e.value > 0), default=None)
    record = output.record
    floats = [
        r for r in data_inputs(record.op, record.arguments) if r.geometry.dtype.is_floating_point
    ]
    # A -inf is most likely a mask, so it is tried last.
    suspects = [
        (ref, found)
        for test in (torch.isnan, torch.isposinf, torch.isneginf)
        for ref in floats
        if worst(ref.tensor()) != FINITE
        and len(found := test(ref.tensor()).flatten().nonzero()[:, 0])
    ]
    return _first_that_matters(output, floats, suspects)


def _first_that_matters(
    output: OutputElement, floats: list[Ref], suspects: list[tuple[Ref, Tensor]]
) -> Element | None:
    """Bisect: rerun the op on harmless numbers, with ever more of the suspects put back."""
    generator = torch_compat.Generator()
    harmless = {
        ref: torch.empty(ref.geometry.shape, dtype=torch.float32, device="cpu")
        .uniform_(0.25, 0.75, generator=generator)
        .to(ref.tensor())
        for ref in floats
    }
    starts = [sum(len(found) for _, found in suspects[:k]) for k in range(len(suspects) + 1)]

    def spoiled_by(count: int) -> bool:
        inputs = {ref: tensor.clone() for ref, tensor in harmless.items()}
        for (ref, found), start in zip(suspects, starts):
            kept = found[: max(0, count - start)]
            inputs[ref].view(-1)[kept] = ref.tensor().reshape(-1)[kept]
        return severity(output.after_rerun(inputs, on_host=False)) != FINITE

    clean, spoiled = 0, starts[-1]
    if not suspects or not spoiled_by(spoiled):
        return None
    while spoiled - clean > 1:
        middle = (clean + spoiled) // 2
        clean, spoiled = (clean, middle) if spoiled_by(middle) else (middle, spoiled)
    group = bisect.bisect_right(starts, clean) - 1
    ref, found = suspects[group]
    return Element(ref, unravel(int(found[clean - starts[group]]), ref.geometry.shape))


def finite_source(output: OutputElement, is_bad: Callable[[float], bool]) -> Element | None:
    """The input element that was already bad. None where this op made the value bad."""
    kind = traits(output.record.op)
    if not kind.elementwise:
        return _same_value(output) if kind.orders_by_value else _moved_from(output)
    operands = output.operands()
    if kind.name in _PICKS_AN_OPERAND:
        return next((each for each in operands if each.value == output.value), None)
    if not operands or not (is_bad(operands[0].value) or operands[0].value == output.value):
        return None
    # Pixels over a stride give a cell: the larger number was in another unit, and not yet bad.
    shrunk = kind.name not in _KEEPS_THE_UNIT and abs(output.value) < abs(operands[0].value)
    return None if shrunk else operands[0]


def _same_value(output: OutputElement) -> Element | None:
    record = output.record
    for ref in data_inputs(record.op, record.arguments) if output.position == 0 else ():
        same = ref.tensor() == output.value
        if same.any():
            return Element(ref, first_true(same))
    return None


def _moved_from(output: OutputElement) -> Element | None:
    """Rerun the op on labels in place of values: one that only moves elements keeps them whole."""
    labels: dict[Ref, Tensor] = {}
    starts = [_FIRST_LABEL]
    for ref in data_inputs(output.record.op, output.record.arguments):
        starts.append(starts[-1] + math.prod(ref.geometry.shape))
        numbers = torch.arange(*starts[-2:], dtype=torch.float64, device="cpu")
        labels[ref] = numbers.view(ref.geometry.shape)
    if not labels or traits(output.record.op).random:
        return None
    try:
        label = output.after_rerun(labels, on_host=True)
    except RuntimeError:  # it takes no float64, so it does more than move elements
        return None
    for ref, start, stop in zip(labels, starts, starts[1:]):
        if start <= label < stop and label == int(label):
            source = Element(ref, unravel(int(label) - start, ref.geometry.shape))
            return source if source.value == output.value else None
    return None
