"""The two ends of a range error: all the values that are known, and the limit with its setting."""

import functools
from dataclasses import dataclass
from pathlib import PureWindowsPath

from cudatriage.diagnosis.causes.terms import Terms
from cudatriage.probe.protocol.census import Census, Split
from cudatriage.probe.protocol.pinpoint import LimitSetting, Pinpoint, SampleSource

_FEW_RECORDS = 3
_SAMPLES_PER_CLASS = 20  # after which a class that has not appeared is taken not to occur


@dataclass(frozen=True)
class Mismatch:
    pin: Pinpoint
    terms: Terms  # in which a fact that was not measured reads as absent
    value: int
    limit: int

    @property
    def census(self) -> Census | None:
        return self.pin.census

    @property
    def source(self) -> SampleSource:
        return self.pin.source or SampleSource()

    @property
    def splits(self) -> tuple[Split, ...]:
        return (self.census, *self.census.splits) if self.census else ()

    @functools.cached_property
    def values(self) -> list[int]:
        """Those known to occur, in order, less the one that the op ignores."""
        terms = self.terms
        counted = [each.value for split in self.splits for each in split.values]
        # Without a census, the ends of the failing tensor are all there is.
        ends = [int(end) for end in (terms.min, terms.max, terms.bad_max) if end is not None]
        return sorted({self.value, *(counted or ends)} - {terms.ignored})

    @property
    def bad_values(self) -> list[int]:
        return [value for value in self.values if not self.takes(value)]

    @property
    def valid_values(self) -> list[int]:
        return [value for value in self.values if self.takes(value)]

    def takes(self, value: int) -> bool:
        return int(self.pin.valid_min or 0) <= value < self.limit

    @property
    def distinct(self) -> int | None:
        return (self.census.distinct_in_all or self.census.distinct) if self.census else None

    @property
    def is_whole(self) -> bool:
        return bool(self.splits) and all(split.is_whole for split in self.splits)

    @property
    def shows_every_class(self) -> bool:
        """Whether so much was read that a value which is absent can be taken not to occur."""
        return self.is_whole or (self.census is not None and self.census.read >= self._enough)

    @property
    def _enough(self) -> int:
        return _SAMPLES_PER_CLASS * self.limit

    @property
    def fills_the_limit(self) -> bool:
        """Whether the valid values reach the last class or row."""
        return any(split.max_valid == self.limit - 1 for split in self.splits)

    @property
    def bad_records(self) -> int | None:
        """How many records are bad. A mosaic puts one record in several samples."""
        if self.source.cell_count is not None and len(self.bad_values) == 1:
            return self.source.cell_count
        return sum(split.bad_samples for split in self.splits) if self.shows_every_class else None

    @property
    def are_few(self) -> bool:
        """Whether the bad records are too few to be a class: a handful, or 1 in 100."""
        read, bad = sum(split.read for split in self.splits), self.bad_records
        if bad is None or self.census is None:
            return False
        usual = [each.samples or 0 for each in self.census.values if not each.bad]
        is_rarer = bool(usual) and bad * 3 <= sum(usual) / len(usual)  # than a typical class
        if bad <= _FEW_RECORDS:
            return is_rarer or (bad * 20 <= read and self.limit not in self.bad_values)
        return is_rarer and bad * 100 <= read

    @property
    def are_strays(self) -> bool:
        """Whether a few bad values lie far out, or apart from valid ones that fill the limit."""
        # Ids are often sparse, so a new one a little past the rest is no sign of damage.
        is_apart = (
            self.terms.is_label and self.limit not in self.bad_values and self.fills_the_limit
        )
        is_far = all(not 0 <= value < 2 * self.limit for value in self.bad_values)
        return (is_apart or is_far) and self.are_few

    @property
    def setting(self) -> LimitSetting | None:
        """What decides the limit, unless it describes weights that are already trained."""
        setting = self.pin.limit_setting
        is_stored = setting and PureWindowsPath(setting.file or "").name == "config.json"
        return None if is_stored and self.terms.resizable else setting

    @property
    def extra(self) -> int:
        """How many classes or rows the code adds to its setting, for a purpose of its own."""
        setting = self.setting
        return 0 if setting is None or setting.counts == "largest" else self.limit - setting.value

    @functools.cached_property
    def reserved(self) -> dict[int, str]:
        """The valid values that mean something else to the job, with what each one is."""
        found = {}
        if self.extra > 0:  # which end they are at is not known, so both are kept clear
            kept = 'which may be the extra class that the job adds, such as "no object"'
            found = dict.fromkeys([0, *range(self.limit - self.extra, self.limit)], kept)
        for each in (self.census.constants or ()) if self.census else ():
            if each.role != "compared":
                found[each.value] = "which the job writes itself"
        lacks_0 = self.census is not None and self.census.min == 1
        if self.terms.is_detector or (lacks_0 and self.terms.min == 0):
            found[0] = "which the job keeps for the background"
        if self.terms.padding_row is not None:
            found[self.terms.padding_row] = "which is the table's padding row"
        return {value: meaning for value, meaning in found.items() if self.takes(value)}
