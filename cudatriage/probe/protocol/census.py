"""The census: one checked argument over the whole dataset, as its op would get it."""

from __future__ import annotations

from dataclasses import dataclass

from .literal import Literal


@dataclass(frozen=True)
class CensusValue:
    """How often one value occurs."""

    value: int
    samples: int | None  # None where the elements could not be told apart by sample
    elements: int
    bad: bool = False  # the op refuses it. Its `ignore_index` is not bad


@dataclass(frozen=True)
class CensusSample:
    """One sample that holds a bad value."""

    sample: int
    values: tuple[int, ...]  # its distinct values, good and bad; of more than 20, both ends
    file: str | None = None  # the likeliest to hold them, of those that it is read from
    largest_stored: int | None = None  # in that file, where it is a mask of one channel


@dataclass(frozen=True)
class FileDifference:
    """Something that all the bad files share, and that none of the good files compared has."""

    trait: Literal["image-mode", "folder", "suffix"]
    bad: str  # such as "L"
    good: tuple[str, ...]  # such as ("P",)
    bad_files: int
    good_files: int  # how many were compared


@dataclass(frozen=True)
class JobConstant:
    """A number that the job's own code puts in the argument, or compares it with."""

    value: int  # as at its line, so before any later shift
    role: Literal["written", "padding", "compared"]  # "padding" is the collate function's
    op: str | None = None  # such as "full", "masked_fill" or "ne"
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Shift:
    """A constant that the job adds to the argument, between the batch and the op."""

    amount: int  # -1 for `labels - 1`
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Split:
    """The argument over one loader or dataset."""

    name: str | None = None
    read: int = 0  # samples
    size: int | None = None  # None for a stream whose end was not reached
    # In order: every value where there are at most 100, or else the 50 at each end.
    values: tuple[CensusValue, ...] = ()
    # These three leave out the op's `ignore_index`.
    min: int | None = None
    max: int | None = None
    distinct: int | None = None
    max_valid: int | None = None  # the largest value that the op takes
    bad_samples: int = 0
    first_bad: tuple[CensusSample, ...] = ()  # at most 10
    differences: tuple[FileDifference, ...] = ()
    # One stretch of its labels counts from 0, and the other from 1, up to the limit itself.
    mixes_numberings: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether every sample was read, so that a value which is absent does not occur."""
        return self.read == self.size


@dataclass(frozen=True)
class Census(Split):
    """The split in which the job failed, with the others and what the job's own ops show."""

    # The job's other loaders and datasets whose batches have the same fields, used yet or not.
    splits: tuple[Split, ...] = ()
    distinct_in_all: int | None = None  # over this split and the others
    # Those that the traced steps showed, which may not be all. None where no step was traced.
    constants: tuple[JobConstant, ...] | None = None
    # In the order applied; `values` are after them. None where the whole way is not known.
    shifts: tuple[Shift, ...] | None = None
