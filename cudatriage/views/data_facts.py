"""What is known of a job's data, in words: a record, all the values, the limit, a scan's reach."""

import itertools
from pathlib import PureWindowsPath

from cudatriage.probe.protocol.census import Census, FileDifference, Split
from cudatriage.probe.protocol.pinpoint import (
    Frame,
    LimitSetting,
    Pinpoint,
    SampleSource,
    format_number,
)
from cudatriage.probe.protocol.scan_results import BadSample, FieldCheck
from cudatriage.report import Audit, AuditLoader
from cudatriage.views import phrases
from cudatriage.views.phrases import Aside, Code, Phrase, Place, code, phrase
from cudatriage.wording import counted, listed, ranges

MOST_FILES = 3

MOST_RUNS = 6
MOST_SPLITS = 3

MOST_CHECKS = 4


def files(source: SampleSource) -> Phrase:
    if not source.files:
        return ()
    first, *others = source.files
    within = None
    if source.offset is not None:
        within = f"element {source.offset:,}, at byte {source.byte_offset or 0:,}"
    elif source.line is None and source.row is not None:
        within = f"row {source.row}, counted from 0"
    return phrase(
        Place(first if source.line is None else f"{first}:{source.line}"),
        within,
        Aside("(holds the value)") if source.file_holds_value and not within else None,
        Aside("also read:") if others else None,
        *phrases.first([Place(file) for file in others], MOST_FILES - 1),
    )


def cell(source: SampleSource) -> Phrase:
    """The raw record's cell, such as "column plan: 'Pro'"."""
    if source.cell is None:
        return ()
    column = "" if source.column is None else f"column {source.column}: "
    return (Code(f"{column}{source.cell!r}"),)


def cells_like_it(source: SampleSource) -> Aside | None:
    if source.cell is None or not source.cell_count:
        return None
    if source.cell_count == 1:
        return Aside("(the only such cell)")
    return Aside(f"(one of {source.cell_count:,} such cells)")


def row(source: SampleSource) -> Phrase:
    """The sample's place in the dataset's own lists and tables."""
    named = (
        *map(Code, source.entries),
        *(Code(f"{name}={value}") for name, value in source.ids.items()),
    )
    if not source.loaded_from or (source.cell is not None and not named):
        return named
    lead = "from" if named else "not known, but the dataset was built from"
    return (*named, Aside(lead), *map(Place, source.loaded_from))


def text(source: SampleSource) -> Phrase:
    token = None if source.token is None else Code(f"token {source.token}")
    return phrase(token, code(source.excerpt))


def moment(source: SampleSource) -> list[str]:
    """Where `generate` had got to."""
    parts = [] if source.input is None else [f"input {source.input} of generate"]
    if source.generated is not None:
        parts.append(f"after {counted(source.generated, 'generated token')}")
    return parts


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
    """A census of many different values lists only those at each end, and may not count them."""
    return split.distinct is not None and len(split.values) >= split.distinct


def _how_many(split: Split) -> str:
    return "many" if split.distinct is None else f"{split.distinct:,}"


def _values_of(split: Split) -> str:
    """Such as "0 to 6, with 30 samples each", or "0 to 4; bad: 38, 75 in 3 samples"."""
    in_samples = f" in {counted(split.bad_samples, 'sample')}" if split.bad_samples else ""
    every = [each.value for each in split.values]
    gaps = sum(high - low > 1 for low, high in itertools.pairwise(every))
    if not lists_every_value(split) or (gaps >= MOST_RUNS and split.distinct):
        spread = f"{_how_many(split)} different ones, from {split.min} to {split.max}"
        return f"{spread}; bad{in_samples}" if in_samples else spread
    counts = {each.samples for each in split.values}
    if len(every) > 1 and not gaps and len(counts) == 1 and (samples := counts.pop()):
        return f"{_runs(every)}, with {counted(samples, 'sample')} each"
    good = _runs([each.value for each in split.values if not each.bad])
    bad = _runs([each.value for each in split.values if each.bad])
    return "; ".join(phrase(good, bad and f"bad: {bad}{in_samples}")) or "none"


def _runs(numbers: list[int]) -> str:
    return ranges(numbers, MOST_RUNS, through=" to ")


def how_much_was_read(split: Split) -> Aside:
    if split.is_whole:
        return Aside(f"(all {counted(split.read, 'sample')} read)")
    if split.size is None:
        return Aside(f"(only {counted(split.read, 'sample')} of the stream read)")
    return Aside(f"(only {split.read:,} of {counted(split.size, 'sample')} read)")


def caption(split: Split) -> str:
    read = how_much_was_read(split)
    if lists_every_value(split):
        return read
    return f"{read}: of {_how_many(split)} different values, only those at each end"


def _difference(found: FileDifference) -> str:
    trait = found.trait.replace("-", " ")
    return (
        f"{trait} {found.bad} in {counted(found.bad_files, 'bad file')}, but "
        f"{listed(found.good, 3)} in the {counted(found.good_files, 'good one')} compared"
    )


def limit(pinpoint: Pinpoint, most: int = 2) -> list[Phrase]:
    """The line that built the layer, and the last lines on the way back to its setting."""
    links, setting = pinpoint.limit_origin, pinpoint.limit_setting
    shown = [*links[:1], *links[1:][1 - most :]]
    rows = [_limit_line(link) for link in shown]
    if setting is None:
        return rows
    if setting.typed:
        return [*rows, (Code(f"{setting.name} {setting.value}"), Aside("on the command line"))]
    return [*rows[:-1], phrase(*(rows[-1] if rows else ()), _about(setting))]


def _limit_line(link: Frame) -> Phrase:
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


def covered(audit: Audit, most: int) -> list[phrases.Entry]:
    """What a scan read and checked of each loader."""
    loaders = (_covered(loader)[:most] for loader in audit.loaders[:most])
    return [entry for rows in loaders for entry in phrases.entries({"covered": rows})]


def _covered(loader: AuditLoader) -> list[phrases.Said]:
    """Empty for a `--keep-going` run, which does not count the samples that it meets."""
    if loader.checked is None:
        return []
    total = "" if loader.size is None else f" of {loader.size:,}"
    counts = f"{loader.checked:,}{total} read, {len(loader.samples):,} bad"
    counts += (
        ", besides those with no number" if any(row.sample is None for row in loader.bad) else ""
    )
    values_first = sorted(loader.checks, key=lambda check: check.sizes_only)
    checks = list(dict.fromkeys(map(_check, values_first)))
    unchecked = listed(loader.unchecked_fields, 8)
    return [
        phrase(Code(loader.name), counts),
        *phrases.first(checks, MOST_CHECKS, " checks in the JSON report"),
        unchecked and (Aside("reached no check that could be replayed:"), Code(unchecked)),
        *map(Aside, loader.limits),
    ]


def _check(check: FieldCheck) -> Phrase:
    site = check.site
    how = "" if check.exact else "; only its unusual values were tried"
    return phrase(
        "the batch's size" if check.sizes_only else Code(", ".join(check.fields)),
        Aside(f"{check.op} needs {check.requirement}{how}"),
        Aside(f"at {PureWindowsPath(site.file).name}:{site.line}") if site else None,
    )


def bad_samples(audit: Audit) -> list[tuple[AuditLoader, BadSample]]:
    return [(loader, row) for loader in audit.loaders for row in loader.bad]


def what_is_wrong(row: BadSample) -> Phrase:
    value = None if row.value is None else Code(format_number(row.value))
    doubt = Aside("(inferred: not tried itself)") if row.inferred else None
    return phrase(value, row.error, doubt)


def where_it_is(bad: BadSample) -> Phrase:
    source = bad.source
    return (*(files(source) or row(source)), *cell(source)) if source else ()
