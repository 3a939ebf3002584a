"""Finds, in the op log, the numbers that a job puts beside its labels or compares them with.

    wanted = torch.full((8, 100), 4)      # 4 is written: "no object"
    wanted[matched] = labels[keep]
    valid = labels != 255                 # 255 is compared

Both belong to the field that `labels` came from. No real label may be moved onto such a number.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import torch

from .. import torch_compat
from ..protocol.census import JobConstant
from ..tensors import Path
from .field_ranges import field_kind
from .op_log import LoggedOp, OpLog, Ref, Version
from .op_traits import data_inputs, traits

MOST_FOR_A_LINE = 3  # more values than that come from a variable, such as a loop over the classes
MOST_FOR_A_FIELD = 200
# For each op that writes a number: that number, or the parameter that holds it.
_WRITES: dict[str, int | str] = {
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    **dict.fromkeys(("fill", "masked_fill", "index_fill", "constant_pad_nd", "scatter"), "value"),
    "index_put": "values",
    "scalar_tensor": "s",
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
}
_KEEPS_VALUES = frozenset(
    "to clone copy where cat stack index index_select gather repeat flip roll".split()
)
_COMPARES = frozenset("eq ne lt le gt ge".split())
_NONE = frozenset[Path]()


class JobConstants:
    """Gathers them by field from each traced step, as the failing step may not get that far."""

    def __init__(self) -> None:
        self.has_read_a_log = False
        self._by_field: dict[Path, dict[JobConstant, None]] = collections.defaultdict(dict)

    def read(self, log: OpLog) -> dict[Version, list[JobConstant]]:
        """Take in a log's constants. Also gives those that each of its tensors may hold."""
        self.has_read_a_log = True
        held: dict[Version, list[JobConstant]] = {}
        copied: dict[Version, frozenset[Path]] = {}

        def fields_in(ref: Ref) -> frozenset[Path]:
            """The fields whose values it holds. Those that only chose where to write are not."""
            return ref.lineage.fields if ref.version.deliveries else copied.get(ref.version, _NONE)

        with torch_compat.without_dispatch_modes(), torch_compat.without_torch_function():
            for record in filter(_is_plain, log.weightless_since(0)):
                name, output = traits(record.op).name, next(filter(None, record.outputs), None)
                if name in _COMPARES:
                    ref, other = record.arguments["self"], record.arguments.get("other")
                    self._add(ref, fields_in(ref), _constant(record, other, "compared"))
                elif output is not None and (name in _KEEPS_VALUES or name in _WRITES):
                    inputs = _kept_inputs(record)
                    found = [each for ref in inputs for each in held.get(ref.version, ())]
                    found = list(dict.fromkeys(found + _written(record)))[:MOST_FOR_A_FIELD]
                    held[output.version] = found
                    copied[output.version] = _NONE.union(*map(fields_in, inputs))
                    self._add(output, copied[output.version], found)
                elif output is not None and name in ("add", "sub"):
                    copied[output.version] = fields_in(record.arguments["self"])
        return held

    def _add(self, ref: Ref, fields: frozenset[Path], constants: list[JobConstant]) -> None:
        # A table of floats has boxes beside its classes, and the number may be meant for those.
        for path in () if ref.geometry.dtype.is_floating_point else fields:
            known = self._by_field[field_kind(path)]
            known.update(dict.fromkeys(constants[: MOST_FOR_A_FIELD - len(known)]))

    def of(self, fields: Iterable[Path], own: Iterable[JobConstant]) -> tuple[JobConstant, ...]:
        """Those of these fields, together with an argument's `own`."""
        of_fields = (each for path in fields for each in self._by_field[field_kind(path)])
        found = dict.fromkeys([*own, *of_fields])
        at_line = collections.Counter((each.file, each.line) for each in found)
        return tuple(each for each in found if at_line[each.file, each.line] <= MOST_FOR_A_LINE)


def _is_plain(record: LoggedOp) -> bool:
    """Whether it is neither a foreach op, nor one whose first tensor could not be logged."""
    first = record.arguments.get("self")
    return not traits(record.op).per_tensor and (first is None or isinstance(first, Ref))


def _kept_inputs(record: LoggedOp) -> list[Ref]:
    """The tensors whose values may still be there in the op's output."""
    inputs, target = data_inputs(record.op, record.arguments), record.arguments.get("self")
    return (
        [*inputs, target] if target and traits(record.op).written and _is_view(target) else inputs
    )


def _written(record: LoggedOp) -> list[JobConstant]:
    parameter = _WRITES.get(traits(record.op).name)
    if isinstance(parameter, int):
        return _constant(record, parameter, "written")
    # torch leaves out an argument that has its default, as a padding of 0 does.
    default = 0 if traits(record.op).name == "constant_pad_nd" else None
    return _constant(record, record.arguments.get(parameter or "", default), "written")


def _is_view(ref: Ref) -> bool:
    """Whether a write to this tensor may leave some of its storage as it was."""
    record = ref.maker.record() if ref.maker and ref.maker.record else None
    return record is not None and not any(record.outputs)


def _constant(record: LoggedOp, given: Any, role: Any) -> list[JobConstant]:
    """The op's number, if it is a whole one. It may have come from Python as a tensor."""
    if isinstance(given, Ref):
        is_number = given.version.entered and not given.geometry.shape and not given.lost
        tensor = given.tensor() if is_number else None
        given = tensor.item() if tensor is not None and tensor.is_cpu else None
    output = next(filter(None, record.outputs), None)
    is_mask = role == "written" and output is not None and output.geometry.dtype is torch.bool
    if type(given) not in (int, float) or not float(given).is_integer() or is_mask:
        return []
    site = record.site
    op = "where" if site.op == "scalar_tensor" else site.op
    return [JobConstant(int(given), role, op, site.file, site.line if site.file else None)]
