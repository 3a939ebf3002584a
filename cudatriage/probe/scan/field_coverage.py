"""What a loader's recipes cover of the checks that its data meets, and what they leave out."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..checks.requirement import Requirement
from ..history.field_ranges import FieldRange, as_integers, field_kind, field_name, is_integer
from ..protocol.scan_results import FieldCheck
from ..tensors import Path, equal
from .data_pass import Extremes, Unusual
from .learning import Learned
from .recordings import MetCheck, Recording

# A tensor that Python makes afresh for one of these ops is the data's. For indexing it may be a
# permutation, say, so there it counts only beside a field that no replayed check reads.
_TAKE_DATA = ("class-target", "index-select")


class _Range(NamedTuple):
    low: float
    high: float
    ignored: int | None

    @classmethod
    def of(cls, need: Requirement) -> _Range:
        low = math.inf if need.low is None else need.low  # a rule that is more than a range
        return cls(low, math.inf if need.high is None else need.high, need.ignored)

    def lies_within(self, other: _Range) -> bool:
        return other.low <= self.low and self.high <= other.high


class Coverage:
    def __init__(self) -> None:
        self._fields: dict[Path, bool] = {}  # every kind seen, and whether it holds integers
        self._read: set[Path] = set()  # those whose values a replayed check reads
        self._ranges: dict[Path, set[_Range]] = {}  # in which a replay has tested each
        self._unreplayed: dict[tuple[Path, str], set[_Range]] = {}
        self._through_python: dict[str, bool] = {}  # by op, whether it surely takes data
        self._changing: set[str] = set()  # the ops whose index follows a number of Python's
        self.copied: set[Path] = set()  # into a dataset that the job built later
        self.ops_behind_checks: set[tuple[str | None, int, str]] = set()  # with file and line

    def add(self, learned: Learned, recordings: list[Recording]) -> None:
        for recording in recordings:
            self._fields.update((field_kind(p), is_integer(t)) for p, t in recording.copies.items())
            self.ops_behind_checks |= recording.ops_behind_checks
        partly_read = _partly_read(learned, recordings)
        for check in learned.checks:
            read = set(map(field_kind, check.reads))
            self._read |= read
            is_range = check.need.low is not None and check.need.total is None
            for path in read - partly_read if is_range else ():
                self._ranges.setdefault(path, set()).add(_Range.of(check.need))
        for check in learned.left_out:
            for path in check.carried:
                self.note_unreplayed(path, check.op, check.need)
            if check.is_replayable and not check.carried:
                self._changing.add(check.op)
        made: dict[object, list[MetCheck]] = collections.defaultdict(list)
        for check in (c for recording in recordings for c in recording.checks if c.is_from_python):
            made[check.key].append(check)
        for first, *later in made.values():
            is_kept_up = len({each.earlier_writes for each in later}) > 1  # by every step anew
            if is_kept_up or _counts_up([each.need.tensor for each in (first, *later)]):
                self._changing.add(first.op)
            elif not all(equal(first.need.tensor, each.need.tensor) for each in later):
                self._through_python[first.op] = first.need.family in _TAKE_DATA

    def note_unreplayed(self, path: Path, op: str, need: Requirement) -> None:
        """Note that a field's own values have reached a check by a way that cannot be replayed."""
        self._unreplayed.setdefault((field_kind(path), op), set()).add(_Range.of(need))

    @property
    def unchecked_fields(self) -> list[str]:
        return [field_name(kind) for kind in self._fields if kind not in self._read]

    @property
    def unread_integers(self) -> set[Path]:
        return {path for path, is_integer in self._fields.items() if is_integer} - self._read

    def left_out(self) -> Iterator[str]:
        """Name each check that no replay covers. Each text has a {} for the loader's name."""
        for (path, op), ranges in self._unreplayed.items():
            tested = self._ranges.get(path, set())
            if not all(any(each.lies_within(needed) for each in tested) for needed in ranges):
                yield f"the check of {_braced(path)} of {{}} by {op}, which cannot be replayed"
        for op in sorted(self._changing):
            yield f"an index of {op} in the steps of {{}}, which changes from one to the next"
        for op, takes_data in self._through_python.items():
            if takes_data or self.unread_integers:
                yield f"the values of {{}} that reach {op} through NumPy or Python"
        for path in self.copied - self._ranges.keys():
            yield f"most of {_braced(path)} of {{}}, which the job copies into another dataset"


def _partly_read(learned: Learned, recordings: list[Recording]) -> set[Path]:
    """The tables of which the replay checks only a few columns, and so vouches for no other use."""
    checked = collections.Counter[Path]()
    for check in learned.checks:
        checked.update(dict.fromkeys(check.reads, check.need.tensor.numel()))
    own = (each for each in recordings if not set(learned.checks).isdisjoint(each.checks))
    tables = (item for each in own for item in each.copies.items() if item[1].dim() == 2)
    return {field_kind(path) for path, table in tables if 2 * checked[path] <= table.numel()}


def _counts_up(indices: list[Tensor]) -> bool:
    """Whether the largest index grew by the same amount with each step, as a pointer does."""
    tops = [int(each.max()) for each in indices if is_integer(each) and each.numel()]
    rises = {later - earlier for earlier, later in zip(tops, tops[1:])}
    return len(tops) > 2 and len(rises) == 1 and rises.pop() > 0


def _braced(path: Path) -> str:
    return field_name(path).replace("{", "{{").replace("}", "}}")


def field_check(check: MetCheck, recordings: list[Recording], exact: bool) -> FieldCheck:
    read = check.reads if exact else check.fields
    fields = tuple(sorted({field_name(field_kind(path)) for path in read or check.fields}))
    limits = {each.need.limit for r in recordings for each in r.checks if each.key == check.key}
    needs = "values that fit its batch" if len(limits) > 1 else check.need.needs
    if check.argument and (supply := check.argument.supply):
        amount = "no fewer" if supply.is_least else "no more"
        needs = f"{amount} places than {field_name(supply.path)} has values for"
    limit, site = None if len(limits) > 1 else check.need.limit, check.site.user_frame
    return FieldCheck(fields, check.op, site, needs, exact, exact and not read, limit)


def unusual_values(
    learned: Learned, recordings: list[Recording], extremes: Extremes
) -> Iterator[Unusual]:
    """Those beyond what the real steps met, in the fields that no recipe follows all the way."""
    checks = learned.checks
    lost = {
        field_kind(path) for each in learned.left_out if each.need.limit for path in each.fields
    }
    followed = {field_kind(path) for each in checks for path in each.reads} - lost
    measured = {field_kind(path) for each in checks for path in each.fields} - lost
    passed = [each for each in recordings if not each.failed]
    for kind in extremes.values.keys() - followed:
        usual = FieldRange()
        for path, tensor in (item for each in passed for item in each.copies.items()):
            if field_kind(path) == kind and (values := as_integers(tensor)) is not None:
                usual.add(values)
        unusual = extremes.beyond(kind, usual)
        yield from (each for each in unusual if not (each.is_width and kind in measured))
    yield from extremes.other_words(set[str]().union(*(each.words for each in passed)))
