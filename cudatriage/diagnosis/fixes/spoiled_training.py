"""Finds what a scan can prove to be amiss in a job that does not crash.

These are what a hasty fix leaves behind: the crash is gone, and the training is wrong.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudatriage.diagnosis.causes.cause_facts import short_place
from cudatriage.probe.protocol.census import Census
from cudatriage.probe.protocol.pinpoint import Frame
from cudatriage.probe.protocol.scan_results import FieldCheck
from cudatriage.report import AuditLoader
from cudatriage.wording import ranges

_LOSSES = ("cross_entropy", "nll_loss", "multi_margin_loss", "one_hot")
_ELEMENTS_PER_VALUE = 10  # at which the values that were seen are taken to be all that there are
_MOST_CLASSES = 100  # a census lists every value only up to here

_listed = functools.partial(ranges, through=" to ")


class CheckCensus(NamedTuple):
    """One check of one loader, over all of its data."""

    loader: AuditLoader
    check: FieldCheck
    census: Census
    limit: int

    @property
    def values(self) -> set[int]:
        return {each.value for each in self.census.values if -self.limit <= each.value < self.limit}

    @property
    def is_saturated(self) -> bool:
        """Whether every value is listed, and each occurs so often that no other is likely to."""
        elements = sum(each.elements for each in self.census.values)
        distinct = self.census.distinct or 0
        is_listed = self.census.is_whole and 0 < distinct <= _MOST_CLASSES
        return is_listed and elements >= _ELEMENTS_PER_VALUE * distinct

    @property
    def where(self) -> str:
        op = "indexing" if self.check.op.startswith(("__", "index_put")) else self.check.op
        return f"{op} at {short_place(self.check.site)}" if self.check.site else op


def counted_checks(loaders: Sequence[AuditLoader]) -> list[CheckCensus]:
    return [
        CheckCensus(loader, check, check.census, check.limit)
        for loader in loaders
        for check in loader.checks
        if check.census and check.limit and not check.sizes_only
    ]


def harms(counted: Sequence[CheckCensus]) -> list[str]:
    """Describe each way in which the job now trains on other things than its data says."""
    return list(dict.fromkeys([*_wraps(counted), *_clashes(counted), *_unlike_splits(counted)]))


def unreached_outputs(counted: Sequence[CheckCensus]) -> Iterator[str]:
    """Describe each loss with several outputs that no label reaches. One is often kept spare."""
    vocabularies = {each.limit for each in counted if each.check.op == "embedding"}
    for splits in _by_place(counted):
        first = splits[0]
        if first.check.op in _LOSSES and first.limit not in vocabularies and first.is_saturated:
            reached = set().union(*(each.values for each in splits))
            if first.limit - len(reached) > 1 and all(each.census.is_whole for each in splits):
                yield (
                    f"No label ever reaches {first.limit - len(reached):,} of the {first.limit:,} "
                    f"classes of {first.where}. The data has only {_listed(reached)}."
                )


def _wraps(counted: Sequence[CheckCensus]) -> Iterator[str]:
    for each in counted:
        low = min(each.values, default=0)
        if each.check.op.startswith(("__", "index_put")) and low < 0 <= max(each.values):
            yield (
                f"The {each.where} is given {low} by {each.loader.name}. That raises no error, "
                f"but silently means {low + each.limit}."
            )


def _clashes(counted: Sequence[CheckCensus]) -> Iterator[str]:
    """The job fills its targets with the last class, and the data has that class too.

    A filler would be in nearly every sample, so one that few samples hold comes from the data.
    """
    for each in counted:
        last, census = each.limit - 1, each.census
        holders = sum(value.samples or 0 for value in census.values if value.value == last)
        for fill in census.constants or ():
            is_a_fill = fill.role == "written" and "full" in (fill.op or "")
            if is_a_fill and fill.value == last > 1 and 0 < 2 * holders <= census.read:
                yield (
                    f"{holders:,} samples of {each.loader.name} have the class {last}, which the "
                    f"job also fills in at {short_place(Frame(fill.file or '', fill.line or 0))}, "
                    "so the two are trained as one."
                )


def _unlike_splits(counted: Sequence[CheckCensus]) -> Iterator[str]:
    for first, *others in _by_place(counted):
        for other in others if first.is_saturated else ():
            new = other.values - first.values
            is_dense = (
                other.values and len(other.values) == max(other.values) - min(other.values) + 1
            )
            if (
                new
                and is_dense
                and other.census.is_whole
                and len(other.values) >= len(first.values)
            ):
                yield (
                    f"{other.loader.name} gives {_listed(new)} to {other.where}, which "
                    f"{first.loader.name} never does. If each split numbers its own values, one "
                    "id means different things in the two."
                )


def _by_place(counted: Sequence[CheckCensus]) -> list[list[CheckCensus]]:
    """Group the checks that are one argument of one op, in different loaders."""
    groups, earlier = collections.defaultdict(list), collections.Counter[object]()
    for each in counted:
        kind = each.check.op, each.check.fields, each.limit
        earlier[id(each.loader), kind] += 1  # two columns of one field may have tables of one size
        groups[kind, earlier[id(each.loader), kind]].append(each)
    return list(groups.values())
