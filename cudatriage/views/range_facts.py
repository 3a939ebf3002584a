"""Both ends of a range error in words: all the values of the argument, and what set its limit."""

import itertools

from cudatriage.probe.protocol.census import Census, FileDifference, Split
from cudatriage.probe.protocol.pinpoint import Frame, LimitSetting, Pinpoint
from cudatriage.views import phrases
from cudatriage.views.phrases import Aside, Code, Phrase, code, counted, phrase

MOST_RUNS = 6
MOST_SPLITS = 3


def values(census: Census | None) -> list[Phrase]:
    """A row for the split that failed and for each that differs, then how the bad files differ."""
    if census is None or not census.read:
        return []
    others = [each for each in census.splits if each.read and _range(each) != _range(census)]
    rows = [
        phrase(code(split.name) if others else None, _values_of(split), how_much_was_read(split))
        for split in (census, *others[:MOST_SPLITS])
    ]
    if left := others[MOST_SPLITS:]:
        rows.append((Aside(f"and {counted(len(left), 'more split')} in the JSON report"),))
    return rows + [(_difference(each),) for each in census.differences[:2]]


def _range(split: Split) -> object:
    return split.min, split.max, split.distinct, [each.value for each in split.values]


def lists_every_value(split: Split) -> bool:
    """A census of many different values lists only those at each end."""
    return len(split.values) >= (split.distinct or 0)


def _values_of(split: Split) -> str:
    """Such as "0 to 6, with 30 samples each", or "0 to 4; bad: 38, 75 in 3 samples"."""
    in_samples = f" in {counted(split.bad_samples, 'sample')}" if split.bad_samples else ""
    every = [each.value for each in split.values]
    gaps = sum(high - low > 1 for low, high in itertools.pairwise(every))
    if not lists_every_value(split) or (gaps >= MOST_RUNS and split.distinct):
        spread = f"{split.distinct:,} different ones, from {split.min} to {split.max}"
        return f"{spread}; bad{in_samples}" if in_samples else spread
    counts = {each.samples for each in split.values}
    if len(every) > 1 and not gaps and len(counts) == 1 and (samples := counts.pop()):
        return f"{_runs(every)}, with {counted(samples, 'sample')} each"
    good = _runs([each.value for each in split.values if not each.bad])
    bad = _runs([each.value for each in split.values if each.bad])
    return "; ".join(phrase(good, bad and f"bad: {bad}{in_samples}")) or "none"


def _runs(numbers: list[int]) -> str:
    return phrases.ranges(numbers, MOST_RUNS, through=" to ")


def how_much_was_read(split: Split) -> Aside:
    if split.is_whole:
        return Aside(f"(all {counted(split.read, 'sample')} read)")
    if split.size is None:
        return Aside(f"(only {counted(split.read, 'sample')} of the stream read)")
    return Aside(f"(only {split.read:,} of {counted(split.size, 'sample')} read)")


def _difference(found: FileDifference) -> str:
    trait = found.trait.replace("-", " ")
    return (
        f"{trait} {found.bad} in {counted(found.bad_files, 'bad file')}, but "
        f"{phrases.listed(found.good, 3)} in the {counted(found.good_files, 'good one')} compared"
    )


def limit(pinpoint: Pinpoint, most: int = 2) -> list[Phrase]:
    """The line that built the layer, and the last lines on the way back to its setting."""
    links, setting = pinpoint.limit_origin, pinpoint.limit_setting
    shown = [*links[:1], *links[1:][1 - most :]]
    rows = [_line(link) for link in shown]
    if setting is None:
        return rows
    if setting.typed:
        return [*rows, (Code(f"{setting.name} {setting.value}"), Aside("on the command line"))]
    return [*rows[:-1], phrase(*(rows[-1] if rows else ()), _about(setting))]


def _line(link: Frame) -> Phrase:
    place = phrases.place(link) if link.user else phrases.library_place(link)
    return phrase(place, code(link.code))


def _about(setting: LimitSetting) -> Aside | None:
    """What the setting's line does not show by itself."""
    if setting.overwrites:
        return Aside(f"(overwrites {setting.overwrites})")
    if setting.kind == "default":
        return Aside(f"({setting.name} is left at its default, {setting.value})")
    if setting.kind == "option":
        return Aside(f"({setting.name} was not given, so it is {setting.value})")
    if setting.is_list:
        return Aside(f"(lists {setting.value:,})")
    if setting.kind == "count":
        verb = "the largest is" if setting.counts == "largest" else "counts"
        return Aside(f"({verb} {setting.value:,})")
    return None
