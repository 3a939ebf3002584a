"""Cuts a recipe from the op log: the ops behind one tensor, back to the batch that it came from."""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..checks.requirement import Requirement
from ..checks.violation import KernelRequirement
from ..context.stack import source_line
from ..history.batches import Batch
from ..history.op_log import LoggedOp, Maker, OpLog, Ref, items_in, refs_in
from ..history.op_traits import traits
from ..tensors import Path, map_arguments, on_host
from .recipe import ALL_SIZES, MOST_SIZES, Argument, Constant, Input, Size, Step, StepOutput

_TAKES_SIZES = re.compile(
    r"(?:unsafe_)?view|reshape|expand|slice|narrow|arange|repeat|(?:new_)?(?:zeros|ones|full|empty)"
)
_TAKE_PIECES = ("slice", "select", "split", "unsafe_split", "unbind")
_TRUNCATES = re.compile(r"[\[,]\s*\d*\s*:\s*[\w(]|narrow\(.*\b0\s*,[^,]*\)")
_STARTS_AT_A_VARIABLE = re.compile(r"[\[,]\s*[A-Za-z_][^\[\],:]*:[^\[\]]*\]")
_NO_SIZES = ("dim", "fill_value", "step")
# Their rules are more than a range.
_NOT_A_RANGE = ("multilabel_margin_loss", "multinomial")
_UNKNOWN: Any = object()  # in place of a tensor that the log cannot account for


class _SeenSize(NamedTuple):
    """A number that the job may have taken from one of its tensors."""

    serial: int  # from when on
    literal: int
    ref: Ref
    dims: tuple[int, ...] | None
    offset: int = 0


class Sources(NamedTuple):
    """The fields of a batch that have a part in a tensor."""

    values: frozenset[Path] = frozenset()
    sizes: frozenset[Path] = frozenset()

    @property
    def fields(self) -> frozenset[Path]:
        return self.values | self.sizes


class Cutter:
    """Cuts the arguments of one batch. Their recipes share the steps that they have in common."""

    def __init__(self, log: OpLog, batch: Batch, batch_size: int) -> None:
        self._log, self._batch, self._batch_size = log, batch, batch_size
        self._began, delivered = log.delivery(batch)  # what is older counts as a constant
        self._read_to = self._began
        self._sizes: dict[int, list[_SeenSize]] = collections.defaultdict(list)
        self._constants: dict[Maker, Constant] = {}
        self._steps: dict[int, Step] = {}
        self._step_sources: dict[int, Sources] = {}
        for ref in delivered:
            self._note_sizes(self._began, ref)

    def cut(self, ref: Ref, op: str, need: Requirement, operand: Ref | None) -> Argument | None:
        """Cut the ops behind `ref`, an argument of `op`, whose first argument is `operand`.

        None where that cannot be replayed, or where the batch has no part in it.
        """
        if not is_replayable(ref, op, need):
            return None
        return self.cut_any(ref, need, operand)

    def cut_any(self, ref: Ref, need: Requirement, operand: Ref | None = None) -> Argument | None:
        """The same, for a caller that knows how to apply the requirement."""
        if ref.lineage.is_opaque or not self.sources(ref).fields:
            return None
        sizes = self._limit(need.limit, operand) if need.limit and operand else []
        refs = [ref, *(size.ref for size in sizes)]
        steps, value = self._steps_behind(refs), self._value(ref)
        limit = self._size(sizes[0], MOST_SIZES) if sizes else None
        items = [value, limit, *(item for step in steps for _, item in items_in(step.arguments))]
        if not all(map(_is_known, items)):
            return None
        rule = None if need.low is None else need.on(torch.empty(0, device="cpu"))
        reads = self._sources([ref], sizes).values
        return Argument(self._log.serial, value, self._needs(refs), steps, reads, rule, limit)

    def sources(self, ref: Ref) -> Sources:
        """Find the fields behind a tensor, also those that only gave some op a number."""
        self._read_sizes()
        self._add_steps([ref])
        return self._sources([ref], [])

    def ops_behind(self, ref: Ref) -> Iterator[tuple[str | None, int, str]]:
        """The file, line and name of each op that leads to a tensor, back to the model's output."""
        for each in self._tensors_behind(ref):
            if entry := each.version.entered:  # from Python's numbers
                yield entry.file, entry.line, "lift_fresh"
            for record in self._records(each):
                yield record.site.file, record.site.line, traits(record.op).name

    def earlier_writes(self, ref: Ref) -> frozenset[int]:
        """The ops of earlier steps whose results lead to a tensor, as a counter's increments do."""
        writers = (each.version.writer for each in self._tensors_behind(ref))
        records = filter(None, (writer() for writer in writers if writer))
        return frozenset(each.serial for each in records if each.serial <= self._began)

    def _tensors_behind(self, ref: Ref) -> list[Ref]:
        found, seen = [ref], set[int]()
        for record in (record for each in found for record in self._records(each)):
            if record.serial not in seen:
                seen.add(record.serial)
                found += (given for _, given in refs_in(record.arguments))
        return found

    def _limit(self, limit: int, operand: Ref) -> list[_SeenSize]:
        """The size that a limit follows, if any. A graph's node count does, unlike a table's."""
        size = self._seen_size(limit, self._log.serial + 1)
        if size is None or limit == self._batch_size or (size.offset and size.dims is not None):
            return []
        return [size] if operand.lineage.batch or self.sources(operand).sizes else []

    def _records(self, ref: Ref) -> list[LoggedOp]:
        """The ops that made this tensor and last wrote to it, if the batch had come by then."""
        if ref.lineage.is_opaque and ref.geometry.dtype.is_floating_point:
            return []
        links = filter(None, (ref.maker.record if ref.maker else None, ref.version.writer))
        return [record for link in links if (record := link()) and record.serial > self._began]

    def _needs(self, refs: list[Ref]) -> frozenset[int]:
        return frozenset(record.serial for ref in refs for record in self._records(ref))

    def _steps_behind(self, refs: list[Ref]) -> tuple[Step, ...]:
        """Every step that leads to these tensors, in the order that they ran."""
        self._add_steps(refs)
        wanted = set(self._needs(refs))
        waiting = list(wanted)
        while waiting:
            further = self._steps[waiting.pop()].needs - wanted
            wanted |= further
            waiting += further
        return tuple(self._steps[serial] for serial in sorted(wanted))

    def _add_steps(self, refs: list[Ref]) -> None:
        """Make a step of each record behind these tensors that has none yet."""
        new: dict[int, tuple[LoggedOp, list[Ref], list[_SeenSize]]] = {}
        pending = list(refs)
        while pending:
            for record in self._records(pending.pop()):
                if record.serial not in self._steps and record.serial not in new:
                    tensors = [ref for _, ref in refs_in(record.arguments)]
                    seen = (self._size_for(record, *each) for each in items_in(record.arguments))
                    sizes = list(filter(None, seen))
                    new[record.serial] = record, tensors, sizes
                    pending += [*tensors, *(size.ref for size in sizes)]
        for serial in sorted(new):
            self._add_step(*new[serial])

    def _add_step(self, record: LoggedOp, tensors: list[Ref], sizes: list[_SeenSize]) -> None:
        kind = traits(record.op)
        truncates = kind.name in ("slice", "narrow") and self._sources(tensors, []).fields

        def plain(name: str, item: Any) -> Any:
            if size := self._size_for(record, name, item):
                return self._size(size, ALL_SIZES if truncates else MOST_SIZES)
            if isinstance(item, torch.device):
                return torch.device("cpu")
            return self._value(item) if isinstance(item, Ref) else item

        arguments = {
            name: map_arguments(functools.partial(plain, name), (value,), {})[0][0]
            for name, value in record.arguments.items()
            if name != "pin_memory"
        }
        length = None
        if kind.name in _TAKE_PIECES and self._sources(tensors, []).values:
            length = record.arguments["self"].geometry.shape[record.arguments.get("dim", 0)]
            if kind.name == "slice" and _is_last_window(record, length):
                arguments["end"] = None
        needs = self._needs([*tensors, *(size.ref for size in sizes)])
        self._step_sources[record.serial] = self._sources(tensors, sizes)
        self._steps[record.serial] = Step(
            record.serial, str(record.op), arguments, needs, bool(kind.written), record.site, length
        )

    def _value(self, ref: Ref) -> Any:
        """What stands for this tensor in a recipe."""
        maker, records, batch = ref.maker, self._records(ref), ref.lineage.batch
        is_written = ref.version.writer is not None and ref.version.writer() in records
        if maker is None or batch not in (None, self._batch):
            return _UNKNOWN
        if batch is not None and ref.version.writer is not None and not is_written:
            return _UNKNOWN  # that op has left the log
        if maker.record is not None and (record := maker.record()) in records:
            assert record is not None
            return StepOutput(record.serial, maker.position)
        if maker.record is None and maker.delivered is not None:
            return Input(*maker.delivered.fields)
        constant = self._constants.setdefault(maker, Constant())
        if constant.tensor is None and not (is_written or batch or ref.lost):
            constant.tensor = on_host(ref.tensor()).clone()
        return constant if is_written or batch is None else _UNKNOWN

    def _sources(self, tensors: list[Ref], sizes: list[_SeenSize]) -> Sources:
        """Join the sources of some tensors and numbers, whose own steps have been made."""
        tensors = [*tensors, *(size.ref for size in sizes if size.dims is None)]
        parts = [self._step_sources[serial] for serial in self._needs(tensors)]
        parts += (Sources(ref.lineage.fields) for ref in tensors)
        parts += (Sources(sizes=size.ref.lineage.fields) for size in sizes)
        return Sources(*(frozenset[Path]().union(*each) for each in zip(Sources(), *parts)))

    def _size(self, size: _SeenSize, level: int) -> Size:
        return Size(size.literal, self._value(size.ref), size.dims, size.offset, level)

    def _size_for(self, record: LoggedOp, name: str, item: Any) -> _SeenSize | None:
        """The size of the batch's that one of an op's numbers is taken to be."""
        if type(item) is not int or name in _NO_SIZES:
            return None
        takes_sizes = _TAKES_SIZES.fullmatch(traits(record.op).name)
        return self._seen_size(item, record.serial) if takes_sizes else None

    def _seen_size(self, literal: int, before: int) -> _SeenSize | None:
        return next((s for s in reversed(self._sizes.get(literal, ())) if s.serial < before), None)

    def _read_sizes(self) -> None:
        """Catch up with the sizes and numbers that the job has got from the batch."""
        for record in self._log.weightless_since(self._read_to):
            for ref in filter(self._is_from_batch, record.returned):
                self._note_sizes(record.serial, ref)
            source = record.arguments.get("self")
            if record.number is not None and source and self._is_from_batch(source):
                for offset in (0, 1):
                    size = _SeenSize(record.serial, record.number + offset, source, None, offset)
                    self._sizes[size.literal].append(size)
        self._read_to = self._log.serial

    def _is_from_batch(self, ref: Ref) -> bool:
        return ref.lineage.batch is self._batch and not ref.lineage.is_opaque

    def _note_sizes(self, serial: int, ref: Ref) -> None:
        """Let the latest integer tensor of a size stand for it, which allows for a truncation."""
        shape, dtype = ref.geometry.shape, ref.geometry.dtype
        exact = {n: _SeenSize(serial, n, ref, (dim,)) for dim, n in enumerate(shape) if n > 1}
        near = [
            each._replace(literal=each.literal + offset, offset=offset)
            for each in exact.values()
            if each.literal != self._batch_size
            for offset in (-1, 1)
        ]
        if len(shape) > 1:
            near.append(_SeenSize(serial, math.prod(shape[:2]), ref, (0, 1)))
        is_integer = not dtype.is_floating_point and dtype is not torch.bool
        for size in exact.values():
            known = self._sizes[size.literal]
            if is_integer or not known or known[-1].offset:
                known.append(size)
        for size in near:
            if size.literal > 1 and not self._sizes[size.literal]:
                self._sizes[size.literal].append(size)


def is_replayable(ref: Ref, op: str, need: Requirement) -> bool:
    """Whether a check is a plain range, on a tensor that needs neither weights nor chance."""
    is_range = need.total is None and need.family != "size-mismatch" and op not in _NOT_A_RANGE
    if op == "ctc_loss" and need.tensor.dim() > 1:
        # It skips each row's padding, so it is a range only where that is seen to be the blank.
        is_range = bool((need.tensor == 0).any()) and need.on(need.tensor).bad.equal(need.bad)
    return is_range and not isinstance(need, KernelRequirement) and not ref.lineage.is_opaque


def _is_last_window(record: LoggedOp, length: int) -> bool:
    """Whether a slice reaches the end, and is one of a loop's and not a truncation.

    `labels[start : start + 512]` and `labels[:512]` are the same op in a short batch, so the source
    decides. In a longer batch the loop would go on, so the recipe's last window takes all the rest.
    """
    file, line = (record.site.library or (record.site.file, record.site.line))[:2]
    code, end = source_line(file or "", line), record.arguments.get("end")
    if end is None or end < length or code is None:
        return False
    return bool(_STARTS_AT_A_VARIABLE.search(code) or not _TRUNCATES.search(code))


def _is_known(item: Any) -> bool:
    item = item.of if isinstance(item, Size) else item
    return item is not _UNKNOWN and not (isinstance(item, Constant) and item.tensor is None)
