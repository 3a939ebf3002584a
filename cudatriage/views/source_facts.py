"""What to open, in words: a sample's file, row and text."""

from cudatriage.probe.protocol.pinpoint import SampleSource
from cudatriage.views import phrases
from cudatriage.views.phrases import Aside, Code, Phrase, Place, code, phrase

MOST_FILES = 3


def files(source: SampleSource) -> Phrase:
    if not source.files:
        return ()
    first, *others = source.files
    offset = None
    if source.offset is not None:
        offset = f"element {source.offset:,}, at byte {source.byte_offset or 0:,}"
    return phrase(
        Place(first if source.line is None else f"{first}:{source.line}"),
        offset,
        Aside("holds the value") if source.file_holds_value and not offset else None,
        Aside("read with") if others else None,
        *phrases.first([Place(file) for file in others], MOST_FILES - 1),
    )


def row(source: SampleSource) -> Phrase:
    return phrase(
        *map(Code, source.entries),
        *(Code(f"{name}={value}") for name, value in source.ids.items()),
        Aside("from" if source.entries else "loaded from") if source.loaded_from else None,
        *map(Place, source.loaded_from),
    )


def text(source: SampleSource) -> Phrase:
    token = None if source.token is None else Code(f"token {source.token}")
    return phrase(token, code(source.excerpt))


def moment(source: SampleSource) -> list[str]:
    """Where `generate` had got to."""
    parts = [] if source.input is None else [f"input {source.input} of generate"]
    if source.generated is not None:
        parts.append(f"after {phrases.counted(source.generated, 'generated token')}")
    return parts
