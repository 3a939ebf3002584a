"""What to open, in words: a sample's file, row and text."""

from cudatriage.probe.protocol.pinpoint import SampleSource
from cudatriage.views import phrases
from cudatriage.views.phrases import Aside, Code, Phrase, Place, code, phrase

MOST_FILES = 3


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
        parts.append(f"after {phrases.counted(source.generated, 'generated token')}")
    return parts
