"""Counts every assertion in a log, exactly, in memory that does not grow with it.

Assertions are read one by one (assertions.py) until one has been seen often enough to be a flood.
From then on it is counted in bulk (floods.py): in the raw bytes, or where those are damaged, as by
wrapping, once they have been cleaned. Only the first and last few kinds are kept, so a stretch that
holds none of those is counted without being read.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick

from cudatriage.facts.log_facts import Assertion, Printing
from cudatriage.logs.input.clean import clean
from cudatriage.logs.parse.assertions import Printed, read_assertions
from cudatriage.logs.parse.floods import STRAY, Counted, Flood, Hits, shapes_in
from cudatriage.logs.parse.lines import host_of, rank_of, time_of

FIRST_KINDS, LAST_KINDS = 24, 8
MAX_THREADS = 1024
MAX_RANKS = 4096
_MARGIN = 1024
_SAMPLE = 8 * _MARGIN  # the end of a stretch, from which shapes are learnt
_ALIKE = 6  # characters
_UNRELIABLE = str.maketrans("", "", " `*")  # characters that some printings lose
# Those, and the quotes, escapes and line breaks that reading takes out.
_LOST_IN_PRINTING = b" `*'\"\\\n"

_NO_FLOOD = Flood()

Key = tuple[str | None, int | None, str | None, bool]  # file, line, condition, garbled


class Extent(NamedTuple):
    """Where one block's assertions are."""

    ends: list[int]  # roughly the first and the last, if there are any
    run: range  # a stretch that holds nothing else


class Tally:
    """Reads assertions one by one until a flood shows its shape, then counts that in bulk."""

    def __init__(self, file_rank: int | None) -> None:
        self.dropped = 0
        self._file_rank = file_rank
        self._kinds: dict[Key, Assertion] = {}
        self._flood = self._cleaned_flood = _NO_FLOOD
        self._had_strays = False

    def feed(self, block: bytes, offset: int) -> Extent:
        flood, rest = self._flood, block
        run, whole_run = flood.unbroken_run(block)
        if whole_run:
            self._add_bulk(whole_run, offset)
            rest = block[: run.start] + block[run.stop :]
        dense = _strays_throughout(rest) if self._had_strays and not flood.shapes else None
        hits, strays = (Hits(b"", []), dense) if dense else flood.search(rest)
        self._had_strays = bool(strays)
        places: list[int] = []
        done = 0
        for start, end in [*_regions(rest, strays), (len(rest), len(rest))]:
            between = hits.within(done, start)
            if between.starts:
                places += between.starts[0], between.starts[-1]
                if (counted := flood.count(rest, between)) is None:
                    start = done  # they do not pair up, so read them one by one
                for bulk in counted or ():
                    self._add_bulk(bulk, offset + between.starts[0])
            if start < end and self._read(rest[start:end], offset + start):
                places += min(start + _MARGIN, end), end
                self._flood = self._learn(self._flood, rest[max(start, end - _SAMPLE) : end])
            done = end
        return Extent([min(places), max(places) + len(run)] if places else [], run)

    def assertions(self) -> list[Assertion]:
        """Each distinct assertion, with its cut and garbled printings folded in."""
        kept: list[tuple[Key, Assertion]] = []
        for key, kind in sorted(self._kinds.items(), key=_damage):
            originals = (
                other
                for known, other in kept
                if _same(key, known) or (kind.count == 1 < other.count and _spliced(key, known))
            )
            original = next(originals, None)
            if original is None:
                kept.append((key, kind))
            elif (kind.condition is None) == (original.condition is None):
                _absorb(original, kind)
        return [kind for _, kind in kept]

    def _read(self, data: bytes, offset: int) -> bool:
        """Cleans a stretch and counts its assertions. Returns whether there were any."""
        text = clean(data.decode(errors="replace"))
        cleaned = text.encode() if len(data) > _SAMPLE else data
        if cleaned != data and self._count_cleaned(cleaned):
            return True
        skipped = self._skip_dropped(text)
        found = list(read_assertions(text[skipped:]))
        for printed in found:
            self._add_one(printed, offset + skipped)
        if cleaned != data:
            self._cleaned_flood = self._learn(self._cleaned_flood, cleaned[-_SAMPLE:])
        return bool(found)

    def _skip_dropped(self, text: str) -> int:
        """Counts a start of the text whose assertions would all be dropped. Returns its length.

        That is so where the text ends in enough new kinds to push out all the others, and its start
        holds none of the kinds that are then kept.
        """
        if len(self._kinds) < FIRST_KINDS or len(text) < _SAMPLE or "epeated " in text:
            return 0
        cut = text.rfind("\n", 0, -_SAMPLE // 2) + 1
        ending = list(dict.fromkeys(map(_key, read_assertions(text[cut:]))))[-LAST_KINDS:]
        if len(ending) < LAST_KINDS or not self._kinds.keys().isdisjoint(ending):
            return 0
        start = text[:cut].encode()
        count = start.count(b"ssertion")
        if not count == start.count(b"ssertion `") == start.count(b" failed."):
            return 0  # some are damaged, and only reading can count those
        if _holds_any(start, [*list(self._kinds)[:FIRST_KINDS], *ending]):
            return 0
        self.dropped += count
        return cut

    def _count_cleaned(self, cleaned: bytes) -> bool:
        """Counts in bulk, and only where reading closely would add nothing but the count."""
        counted = self._cleaned_flood.count_all(cleaned) if self._cleaned_flood.shapes else None
        if not counted or not all(map(self._is_nothing_new, counted)):
            return False
        for bulk in counted:
            self._kind(bulk.shape.example).count += bulk.times
        return True

    def _is_nothing_new(self, counted: Counted) -> bool:
        kind = self._kinds.get(_key(counted.shape.example))
        if kind is None or kind.threads_complete or 0 < len(kind.threads) < MAX_THREADS:
            return False
        ranks = {self._rank(label.decode(errors="replace")) for label in counted.labels}
        return ranks <= kind.printings.keys()

    def _add_one(self, printed: Printed, offset: int) -> None:
        kind = self._kind(printed)
        kind.count += printed.times
        kind.threads_complete &= printed.times <= 1
        self._note_rank(kind, printed.prefix, offset + printed.start)
        if printed.thread and len(kind.threads) < MAX_THREADS:
            kind.threads.add(printed.thread)
        elif printed.thread not in kind.threads:
            kind.threads_complete = False

    def _add_bulk(self, counted: Counted, offset: int) -> None:
        kind = self._kind(counted.shape.example)
        kind.count += counted.times
        kind.threads_complete = False
        for order, label in enumerate(counted.labels or ([] if kind.printings else [b""])):
            self._note_rank(kind, label.decode(errors="replace"), offset + order)

    def _kind(self, printed: Printed) -> Assertion:
        key = _key(printed)
        if (kind := self._kinds.get(key)) is None:
            if len(self._kinds) == FIRST_KINDS + LAST_KINDS:
                self.dropped += self._kinds.pop(list(self._kinds)[FIRST_KINDS]).count
            kind = Assertion(printed.file, printed.line, printed.condition, form=printed.form)
            self._kinds[key] = kind
        kind.kernel = kind.kernel or printed.kernel
        kind.detail = kind.detail or printed.detail
        if printed.form == "device":
            kind.form = "device"
        return kind

    def _rank(self, prefix: str) -> int | None:
        rank = rank_of(prefix)
        return self._file_rank if rank is None else rank

    def _note_rank(self, kind: Assertion, prefix: str, position: int) -> None:
        rank = self._rank(prefix)
        if rank not in kind.printings and len(kind.printings) < MAX_RANKS:
            kind.printings[rank] = Printing(position, host_of(prefix), time_of(prefix))

    def _learn(self, flood: Flood, sample: bytes) -> Flood:
        floods = {key for key, kind in self._kinds.items() if kind.count >= MAX_THREADS}
        known = flood.shapes
        new = [
            shape
            for shape in (shapes_in(sample) if floods else ())
            if _key(shape.example) in floods
            and all((shape.head, shape.tail) != (old.head, old.tail) for old in known)
        ]
        return Flood([*new, *known][: FIRST_KINDS + LAST_KINDS]) if new else flood


def _holds_any(text: bytes, keys: list[Key]) -> bool:
    """Whether the text has both the line number and the condition of one of these kinds."""
    squeezed = text.translate(None, _LOST_IN_PRINTING)
    words = []
    for _, line, condition, _ in keys:
        ending = f"{condition or ''}failed".encode().translate(None, _LOST_IN_PRINTING)
        words.append({ending, b":%d:" % line} if line else {ending})
    wanted = list(set().union(*words))
    hits = BytesAhoCorasick(wanted).find_matches_as_indexes(squeezed, overlapping=True)
    found = {wanted[word] for word, _, _ in hits}
    return any(both <= found for both in words)


def _key(printed: Printed) -> Key:
    condition = printed.condition and _squeezed(printed.condition)
    return printed.file, printed.line, condition, printed.garbled


@functools.lru_cache(maxsize=256)
def _squeezed(condition: str) -> str:
    return condition.translate(_UNRELIABLE)


def _damage(item: tuple[Key, Assertion]) -> tuple[int, ...]:
    """Sorts the best preserved first, so that the others can find their original."""
    (file, _, condition, garbled), kind = item
    return condition is None, garbled, kind.count == 1, -len(file or ""), -kind.count


def _same(damaged: Key, whole: Key) -> bool:
    file, line, condition, garbled = damaged
    same_place = file is None or (line == whole[1] and (whole[0] or "").endswith(file))
    if condition is None:
        return same_place
    return condition == whole[2] and (same_place or (garbled and not whole[3]))


def _spliced(damaged: Key, whole: Key) -> bool:
    """Whether it can be that assertion with another's output written into its name or condition."""
    file, line, condition, _ = damaged
    if not (line and line == whole[1] and condition and whole[2]):
        return False
    # Both ends must agree, since checks that share a line often differ only in their bound.
    same_ends = condition.startswith(whole[2][:_ALIKE]) and condition.endswith(whole[2][-_ALIKE:])
    return condition == whole[2] or (file == whole[0] and same_ends)


def _absorb(kind: Assertion, other: Assertion) -> None:
    kind.count += other.count
    kind.threads |= other.threads
    kind.threads_complete &= other.threads_complete
    for rank, printing in other.printings.items():
        if rank not in kind.printings or printing.position < kind.printings[rank].position:
            kind.printings[rank] = printing


def _strays_throughout(data: bytes) -> list[int] | None:
    """Where strays make all of the data one region, just enough of them to show that."""
    strays = []
    for start in [*range(0, len(data), 3 * _MARGIN), max(0, len(data) - _MARGIN)]:
        if not (stray := STRAY.search(data, start, start + _MARGIN)):
            return None
        strays.append(stray.start())
    return sorted(strays)


def _regions(data: bytes, strays: list[int]) -> Iterator[tuple[int, int]]:
    """Stretches that hold the strays with a margin, never overlap, and cut no assertion."""
    start = None
    for stray, following in zip(strays, [*strays[1:], None], strict=False):
        if start is None:
            start = _boundary(data, stray - 2 * _MARGIN) if stray > 2 * _MARGIN else 0
        if following is None or following - stray > 4 * _MARGIN:
            yield start, _boundary(data, stray + _MARGIN)
            start = None


def _boundary(data: bytes, place: int) -> int:
    """The end of a line, or else of an assertion, within one margin after `place`."""
    if place + _MARGIN >= len(data):
        return len(data)
    for ending in (b"\n", b"failed."):
        if (found := data.find(ending, place, place + _MARGIN)) >= 0:
            return found + len(ending)
    return place
