"""Takes the user's own data out of a report that will be shared.

What describes a sample is built afresh from the parts that are known to be safe: positions, counts
and the names that the job's code uses. So a field that is added later stays private by default.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator
from pathlib import PureWindowsPath
from typing import TypeVar

from cudatriage.probe.protocol.census import Census, FileDifference, Split
from cudatriage.probe.protocol.pinpoint import FileChange, Number, Picture, Pinpoint, SampleSource
from cudatriage.probe.protocol.scan_results import BadSample, FieldCheck
from cudatriage.report import Audit, Cause, Fix, Report
from cudatriage.views.credentials import REDACTED
from cudatriage.views.plots import Window
from cudatriage.views.strings import map_text

S = TypeVar("S", bound=Split)

MOST_CLASSES = 1000  # with more, the labels are probably tokens
MOST_OF_A_KIND = 8  # more files than that in one folder are probably named for samples
_SAFE_ENTRY = re.compile(
    r'(?:[\w.]+(?:\["[a-z_]+"\])*|elements |/\w+)\[[\d:, ]+\]|DataFrame row \d+'
)
_SPECIAL_TOKEN = re.compile(r"<[^\s]*>|\[[A-Z_]+\]")
_HUNK = re.compile(r"@@ -(\d{1,9})(?:,\d+)? \+")
_SUFFIX = re.compile(r"(?:\.[A-Za-z][A-Za-z0-9]{0,10})?")
# These errors quote names from the code. Any other may quote the data that it choked on.
_QUOTES_NO_DATA = """
    Runtime Accelerator DeviceAssert OutOfMemory Import ModuleNotFound Attribute Name Type Index
    NotImplemented DistBackend ChildFailed
""".split()
_ERROR = re.compile(r"\b(?P<kind>\w*?)(?:Error|Exception|Invalid)[:(].*")
_QUOTED = re.compile(r"""(?<!\w)(b?)(?:'(?:\\.|[^'\\])*+(?:'|$)|"(?:\\.|[^"\\])*+(?:"|$))""")


def without_data(report: Report) -> tuple[Report, int]:
    """The report, and how many distinct pieces of data were taken out of it."""
    remover = _Remover()
    report = dataclasses.replace(
        report,
        pinpoint=report.pinpoint and remover.pinpoint(report.pinpoint),
        audit=report.audit and remover.audit(report.audit),
        events=tuple(
            dataclasses.replace(event, causes=tuple(map(remover.cause, event.causes)))
            for event in report.events
        ),
        files=remover.changes(report.files),
        fix=report.fix and remover.fix(report.fix),
    )
    return map_text(report, remover.in_sentences()), len(remover.removed)


class _Remover:
    def __init__(self) -> None:
        self.removed: dict[str, str] = {}  # each piece, and what stands in its place

    def _hide(self, piece: str, stand_in: str = REDACTED) -> str:
        return self.removed.setdefault(piece, stand_in)

    def _file(self, path: str) -> str:
        suffix = PureWindowsPath(path).suffix
        return self._hide(path, REDACTED + (suffix if _SUFFIX.fullmatch(suffix) else ""))

    def source(self, source: SampleSource) -> SampleSource:
        is_special = source.token is None or _SPECIAL_TOKEN.fullmatch(source.token)
        for piece in filter(None, (*source.ids.values(), source.excerpt, source.cell)):
            self._hide(f"\0{piece}")  # counted, and quoted in no sentence
        return SampleSource(
            files=tuple(map(self._file, source.files)),
            file_holds_value=source.file_holds_value,
            line=source.line,
            offset=source.offset,
            byte_offset=source.byte_offset,
            entries=tuple(e if _SAFE_ENTRY.fullmatch(e) else self._hide(e) for e in source.entries),
            loaded_from=tuple(map(self._file, source.loaded_from)),
            loader=source.loader,
            is_copy=source.is_copy,
            added_by=source.added_by,
            is_random=source.is_random,
            token=source.token if is_special else None,
            input=source.input,
            generated=source.generated,
            row=source.row,
            column=source.column,
            cell=source.cell and REDACTED,
            cell_count=source.cell_count,
            was_missing=source.was_missing,
            timed_out=source.timed_out,
        )

    def pinpoint(self, found: Pinpoint) -> Pinpoint:
        picture = _picture(found)
        if picture != found.picture:
            self._hide("\0the picture")
        return dataclasses.replace(
            found,
            source=found.source and self.source(found.source),
            sample_path=found.sample_path and self._file(found.sample_path),
            picture=picture,
            census=found.census and self.census(found.census, _are_classes(found)),
        )

    def census(self, census: Census, are_classes: bool) -> Census:
        splits = tuple(self._split(each, are_classes) for each in census.splits)
        return dataclasses.replace(self._split(census, are_classes), splits=splits)

    def _split(self, split: S, are_classes: bool) -> S:
        """The totals stay. One sample's values stay only as classes, as tokens spell its text."""
        first_bad = tuple(
            dataclasses.replace(
                each,
                values=each.values if are_classes else (),
                file=each.file and self._file(each.file),
            )
            for each in split.first_bad
        )
        differences = tuple(map(self._difference, split.differences))
        return dataclasses.replace(split, first_bad=first_bad, differences=differences)

    def _difference(self, found: FileDifference) -> FileDifference:
        def safe(text: str) -> str:
            is_suffix = found.trait == "suffix" and _SUFFIX.fullmatch(text)
            return text if is_suffix or found.trait == "image-mode" else self._hide(f"\0{text}")

        return dataclasses.replace(found, bad=safe(found.bad), good=tuple(map(safe, found.good)))

    def fix(self, fix: Fix) -> Fix:
        return dataclasses.replace(
            fix,
            patch=fix.patch and "".join(f"{line}\n" for line in _changed_lines(fix.patch)),
            changes=tuple(dataclasses.replace(each, patch=None) for each in fix.changes),
            next_cause=fix.next_cause and self.cause(fix.next_cause),
        )

    def cause(self, cause: Cause) -> Cause:
        for piece in cause.quoted_data:
            if not (_SAFE_ENTRY.fullmatch(piece) or _SPECIAL_TOKEN.fullmatch(piece)):
                self._file(piece)
        return dataclasses.replace(cause, quoted_data=())

    def row(self, row: BadSample) -> BadSample:
        kind, _, message = (row.error or "").partition(": ")
        if message:
            self._hide(f"\0{message}")
        source = row.source and self.source(row.source)
        return BadSample(
            row.sample, row.check, row.value, row.count, kind or None, row.inferred, source
        )

    def audit(self, audit: Audit) -> Audit:
        groups = (
            dataclasses.replace(
                group,
                paths=tuple(map(self._file, group.paths)),
                cause=group.cause and self.cause(group.cause),
            )
            for group in audit.groups
        )
        loaders = (
            dataclasses.replace(
                each,
                bad=tuple(self.row(r) if r.error or r.source else r for r in each.bad),
                checks=tuple(map(_with_only_totals, each.checks)),
            )
            for each in audit.loaders
        )
        return dataclasses.replace(audit, groups=tuple(groups), loaders=tuple(loaders))

    def changes(self, changes: tuple[FileChange, ...]) -> tuple[FileChange, ...]:
        """A checkpoint keeps its name. A prediction that is saved under its sample's does not."""
        paths = [PureWindowsPath(change.path) for change in changes]
        alike = collections.Counter((path.parent, path.suffix) for path in paths)
        kept = []
        for change, path in zip(changes, paths, strict=True):
            if alike[path.parent, path.suffix] <= MOST_OF_A_KIND:
                kept.append(change)
            else:
                name = change.path.removesuffix(path.name) + self._file(path.name)
                kept.append(dataclasses.replace(change, path=name, other_version=None))
        return tuple(kept)

    def in_sentences(self) -> Callable[[str], str]:
        """Removes from any text the pieces that were found so far, and what an error quotes."""
        pieces = sorted((p for p in self.removed if p[:1] not in "\0"), key=len, reverse=True)
        known = re.compile(rf"(?<![\w/\\.])(?:{'|'.join(map(re.escape, pieces)) or '(?!)'})(?!\w)")

        def change(text: str) -> str:
            return _ERROR.sub(self._error, known.sub(lambda piece: self.removed[piece[0]], text))

        return change

    def _error(self, error: re.Match[str]) -> str:
        if error["kind"] in _QUOTES_NO_DATA:
            start = error.end("kind") - error.start() + 1  # another error may be quoted in it
            return error[0][:start] + _ERROR.sub(self._error, error[0][start:])
        return _QUOTED.sub(lambda quoted: f"'{self._hide(chr(0) + quoted[0])}'", error[0])


def _with_only_totals(check: FieldCheck) -> FieldCheck:
    if check.census is None:
        return check
    census = dataclasses.replace(check.census, first_bad=(), differences=(), splits=())
    return dataclasses.replace(check, census=census)


def _changed_lines(patch: str) -> Iterator[str]:
    """The diff without its context lines, with a heading that places each run of changes.

    In a config file the neighbours of a setting are often paths and passwords. So
    `@@ -3,7 +3,7 @@`, with three lines of context, becomes `@@ line 6 @@` with none.
    """
    number, is_in_run = 0, False
    for line in patch.splitlines():
        if hunk := _HUNK.match(line):
            number, is_in_run = int(hunk[1]), False
        elif line.startswith(("--- a/", "+++ b/")):
            yield line
        elif line.startswith(("-", "+")):
            if not is_in_run:
                yield f"@@ line {number} @@"
            yield line
            number, is_in_run = number + line.startswith("-"), True
        elif line.startswith(" "):
            number, is_in_run = number + 1, False


def _are_classes(found: Pinpoint) -> bool:
    return found.limit is not None and found.limit <= MOST_CLASSES and found.op != "embedding"


def _picture(found: Pinpoint) -> Picture | None:
    """Class numbers and a few probabilities are safe. Token ids and a model's input are not.

    A grid of many shades may be the user's image, as an autoencoder's target is. Of such a grid
    only the places of NaN and infinity are kept, as those of large values would trace its outline.
    """
    picture, is_probability = found.picture, found.limit is None and found.valid_min is not None
    if picture is None or not (_are_classes(found) or is_probability):
        return None
    window = Window(picture)
    if window.labelled or (window.is_mask() and not is_probability):
        return picture
    if not isinstance(found.value, str):
        return None
    blank: Number = "nan"  # which is drawn as an empty cell
    return dataclasses.replace(
        picture,
        values=tuple((blank,) * len(row) for row in picture.values),
        bad=tuple(
            (r, c)
            for r, row in enumerate(picture.values)
            for c, value in enumerate(row)
            if isinstance(value, str)
        ),
    )
