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
# The parameter that holds the number, for each op that writes one.
_WRITES = {
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    **dict.fromkeys(("fill", "masked_fill", "index_fill", "constant_pad_nd", "scatter"), "value"),
    "index_put": "values",
    "scalar_tensor": "s",
}
_FIXED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_KEEPS_VALUES = frozenset(
    "to clone copy where cat stack index index_select gather repeat flip roll".split()
)
_COMPARES = frozenset("eq ne lt le gt ge".split())


class JobConstants:
    """Gathers them by field from each traced step, as the failing step may not get that far."""

    def __init__(self) -> None:
        self.has_read_a_log = False
        self._by_field: dict[Path, dict[JobConstant, None]] = collections.defaultdict(dict)

    def read(self, log: OpLog) -> dict[Version, list[JobConstant]]:
        """Take in a log's constants. Also gives those that each of its tensors may hold."""
        self.has_read_a_log = True
        held: dict[Version, list[JobConstant]] = {}
        with torch_compat.without_dispatch_modes(), torch_compat.without_torch_function():
            for record in log.weightless_since(0):
                if traits(record.op).name in _COMPARES:
                    found = _constant(record, record.arguments.get("other"), "compared")
                    self._add(record.arguments.get("self"), found)
                elif any(record.outputs) and (found := _written(record, held)):
                    output = next(filter(None, record.outputs))
                    held[output.version] = list(dict.fromkeys(found))[:MOST_FOR_A_FIELD]
                    self._add(output, found)
        return held

    def _add(self, ref: Any, constants: list[JobConstant]) -> None:
        for _, path in ref.lineage.carried if isinstance(ref, Ref) else ():
            known = self._by_field[field_kind(path)]
            known.update(dict.fromkeys(constants[: MOST_FOR_A_FIELD - len(known)]))

    def of(self, fields: Iterable[Path], own: Iterable[JobConstant]) -> tuple[JobConstant, ...]:
        """Those of these fields, together with an argument's `own`."""
        of_fields = (each for path in fields for each in self._by_field[field_kind(path)])
        found = dict.fromkeys([*own, *of_fields])
        at_line = collections.Counter((each.file, each.line) for each in found)
        return tuple(each for each in found if at_line[each.file, each.line] <= MOST_FOR_A_LINE)


def _written(record: LoggedOp, held: dict[Version, list[JobConstant]]) -> list[JobConstant]:
    """The constants in an op's output: its own, and those that its inputs held."""
    name, arguments = traits(record.op).name, record.arguments
    if traits(record.op).per_tensor:
        return []
    if name in _FIXED:
        return _constant(record, _FIXED[name], "written")
    if name not in _WRITES and name not in _KEEPS_VALUES:
        return []
    inputs = data_inputs(record.op, arguments)
    if traits(record.op).written and "self" in arguments and _is_view(arguments["self"]):
        inputs.append(arguments["self"])
    # torch leaves out an argument that has its default, as a padding of 0 does.
    given = arguments.get(_WRITES.get(name, ""), 0 if name == "constant_pad_nd" else None)
    inherited = [each for ref in inputs for each in held.get(ref.version, ())]
    return inherited + _constant(record, given, "written")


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
