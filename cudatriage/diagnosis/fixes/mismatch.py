"""The values and the limit of a range error, with what can be measured of the two together."""

import functools
import re
from dataclasses import dataclass
from pathlib import PureWindowsPath

from cudatriage.diagnosis.causes.terms import Terms
from cudatriage.probe.protocol.census import Census, Split
from cudatriage.probe.protocol.pinpoint import LimitSetting, Pinpoint, SampleSource

_FEW_RECORDS = 3
_MOST_SPECIAL_IDS = 8  # at the start of a vocabulary, such as padding and "unknown"
_MOST_KEPT_ROWS = 2  # at the start of a table of positions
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
        read = self.census.read if self.census else 0
        return self.is_whole or read >= _SAMPLES_PER_CLASS * self.limit

    @property
    def is_padding(self) -> bool:
        """Whether the value fills out the batch's short rows, and no sample holds it."""
        constants = (self.census and self.census.constants) or ()
        is_filled_in = any((c.value, c.role) == (self.value, "padding") for c in constants)
        return is_filled_in and not any(split.bad_samples for split in self.splits)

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
    def has_trained_head(self) -> bool:
        """Whether a checkpoint's own config gives the number of classes."""
        return self.terms.is_given_label and self.pin.limit_setting is not self.setting

    @property
    def first_position(self) -> int:
        """The row of a table of positions at which a library's model begins: 2 in RoBERTa."""
        column, length = (self.pin.index or (0,))[-1], (self.pin.shape or (0,))[-1]
        if not self.terms.library or column <= _MOST_KEPT_ROWS:
            return 0
        # The first holds for a row that is padded at its end, and the second for the longest row.
        offsets = self.value - column, int(self.terms.max or 0) + 1 - length
        return max((each for each in offsets if 0 < each <= _MOST_KEPT_ROWS), default=0)

    @property
    def are_equally_long(self) -> bool:
        """Whether every sample reaches the last position, as the blocks of one long text do."""
        census = self.census
        if census is None or census.read < 3 or not census.values:
            return False
        longest = max(census.values, key=lambda each: each.value).samples or 0
        return longest >= census.read - 1  # the last block may be short

    @property
    def extra(self) -> int:
        """How many classes or rows the code adds to its setting, for a purpose of its own."""
        setting = self.setting
        if setting is None or setting.counts == "largest":
            return 0
        return self.limit - setting.value + self.cancelled

    @property
    def cancelled(self) -> int:
        """1 where the job takes 1 from a count and a library adds 1, as for "no object"."""
        is_unchanged = self.setting and self.setting.value == self.limit and self.terms.library
        return int(bool(is_unchanged and re.search(r"\)\s*-\s*1\b", self.limit_code)))

    @property
    def limit_code(self) -> str:
        lines = (each for each in self.pin.limit_origin if each.file.endswith(".py"))
        return "\n".join(each.code or "" for each in lines)

    @property
    def is_sized_by_names(self) -> bool:
        """Whether the job gives transformers its class names, which a `num_labels` would undo."""
        return self.terms.is_given_label and "id2label" in self.limit_code

    @property
    def lacks_added_tokens(self) -> bool:
        """Whether the limit is a tokenizer's `vocab_size`, and the value lies within its length."""
        is_its_size = bool(self.setting and (self.setting.counted or "").endswith(".vocab_size"))
        return is_its_size and self.values[-1] < (self.terms.tokenizer_size or 0)

    @property
    def moves_with_its_setting(self) -> bool:
        """Whether a larger setting may give larger ids too, as in `hash(word) % BUCKETS + 1`."""
        setting, origin = self.setting, self.pin.origin
        if not (setting and setting.name and origin and self.terms.is_embedding):
            return False
        if self.values[-1] >= self.limit + _MOST_KEPT_ROWS or self.terms.library:
            return False
        name = re.escape(setting.name.lstrip("-").replace("-", "_").rpartition(".")[2])
        is_behind_a_class_token = self.terms.is_position and self.are_equally_long
        return is_behind_a_class_token or bool(re.search(rf"\b{name}\b", origin.code or ""))

    @property
    def skips_first_ids(self) -> bool:
        """Whether the limit counts the values rightly, but their numbers do not start at 0."""
        setting, low, high = self.setting, self.values[0], self.values[-1]
        if setting is None or not (setting.is_list or setting.counts in ("distinct", "items")):
            return False
        is_few = 0 < low <= _MOST_SPECIAL_IDS and self.extra == 0
        return is_few and high - low + 1 == self.limit == len(self.values)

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
        if self.terms.op == "ctc_loss":
            found.update(dict.fromkeys([0, self.limit - 1], "which may be the loss's blank"))
        if self.terms.ignored is not None:
            found[self.terms.ignored] = "which the loss ignores"
        if self.terms.padding_row is not None:
            found[self.terms.padding_row] = "which is the table's padding row"
        return {value: meaning for value, meaning in found.items() if self.takes(value)}
