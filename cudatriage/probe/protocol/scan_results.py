"""The parts of a scan's report that the probe fills in. `report.py` offers them to users."""

from __future__ import annotations

from dataclasses import dataclass, field

from .census import Census
from .pinpoint import Frame, Number, SampleSource


@dataclass(frozen=True)
class FieldCheck:
    """One check that a loader's data reaches."""

    fields: tuple[str, ...]  # the parts of the batch that lead to it
    op: str
    site: Frame | None = None
    requirement: str | None = None
    exact: bool = True  # False where only a few samples were tried, on the job's own step
    sizes_only: bool = False  # the sizes of `fields` lead to it, and their values do not
    limit: int | None = None  # for an index, unless it differs from batch to batch
    # From a scan, for an exact check with a `limit`, clean or not. Of ranks, it is one's share.
    census: Census | None = field(default=None, compare=False)


@dataclass(frozen=True)
class BadSample:
    sample: int | None  # None where no one sample holds the value, or it has no number
    check: int | None = None  # a position in its loader's `checks`; None for an `error`
    value: Number | None = None  # the first bad one
    count: int = 0  # bad elements
    error: str | None = None  # what it raised
    inferred: bool = False  # it was not tried, but holds the same value as one that failed
    source: SampleSource | None = None
