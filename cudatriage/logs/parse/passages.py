"""Chooses the few passages of a large log that are worth reading closely.

They are its start, its end, even samples in between, and the surroundings of the first and last
few hits of each trigger word. A small log is one passage.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from cudatriage.facts.log_facts import SearchPhrase
from cudatriage.logs.parse.counting import Extent

HEAD, TAIL = 64 << 10, 128 << 10
MAX_SAMPLES = 256
_SAMPLE = 400
WORDS_PER_FINDER = 64  # beyond this the library leaves its vectorised search
_ASSERTIONS = b""  # stands in for a trigger word


class Passage(NamedTuple):
    offset: int
    data: bytes

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


class _Keeper:
    """The first and the last few passages around one trigger word."""

    def __init__(self, failure: bool) -> None:
        # A traceback comes before its message; a clue needs only its own line.
        self.before, self.after, self._keep = (24 << 10, 16 << 10, 3) if failure else (400, 400, 6)
        self.first: list[Passage] = []
        self.last: collections.deque[Passage] = collections.deque(maxlen=self._keep)

    @property
    def wants_more(self) -> bool:
        return len(self.first) < self._keep


class Triggers:
    """The search for trigger words, built once for all of a job's files."""

    def __init__(self, phrases: Iterable[SearchPhrase]) -> None:
        # Each word, and whether it can signal a failure. The first is for any Python exception.
        self.words = {b"Error: ": True}
        for phrase in phrases:
            for word in map(str.encode, phrase.words if phrase.anywhere else ()):
                self.words[word] = phrase.failure or self.words.get(word, False)
        words = sorted(self.words)  # alike words side by side give fewer false starts
        groups = [
            words[at : at + WORDS_PER_FINDER] for at in range(0, len(words), WORDS_PER_FINDER)
        ]
        self.finders = [
            (group, BytesAhoCorasick(group, matchkind=MatchKind.LeftmostFirst)) for group in groups
        ]


class Passages:
    def __init__(self, triggers: Triggers) -> None:
        self.size = 0
        self._finders = triggers.finders
        self._keepers = {word: _Keeper(failure) for word, failure in triggers.words.items()}
        self._keepers[_ASSERTIONS] = _Keeper(failure=True)
        self._recent: collections.deque[Passage] = collections.deque(maxlen=3)
        self._waiting: dict[bytes, list[int]] = {}
        self._head = b""
        self._samples: list[Passage] = []
        self._stride = 2048

    def feed(self, block: bytes, assertions: Extent) -> None:
        self._recent.append(Passage(self.size, block))
        self._keep_waiting()  # hits wait one block for the text that follows them
        hits = collections.defaultdict(list)
        run = assertions.run
        for skipped, part in (0, block[: run.start]), (run.stop, block[run.stop :]):
            for words, finder in self._finders:
                for word, start, _ in finder.find_matches_as_indexes(part):
                    hits[words[word]].append(self.size + skipped + start)
        hits[_ASSERTIONS] = [self.size + at for at in assertions.ends]
        self._waiting = hits
        self._head = self._head or block[:HEAD]
        self._sample(block)
        self.size += len(block)

    def finish(self) -> list[Passage]:
        """The passages in order, joined where they touch, and trimmed to whole lines."""
        self._keep_waiting()
        chosen = [Passage(0, self._head), *self._samples, self._slice(self.size - TAIL, self.size)]
        for keeper in self._keepers.values():
            chosen += [*keeper.first, *keeper.last]
        return [self._trim(passage) for passage in _join(sorted(chosen))]

    def _keep_waiting(self) -> None:
        for word, offsets in self._waiting.items():
            keeper = self._keepers[word]
            for offset in offsets:
                if not keeper.wants_more:
                    keeper.last.append(self._around(offsets[-1], keeper))
                    break
                if not keeper.first or offset > keeper.first[-1].end - keeper.after // 2:
                    keeper.first.append(self._around(offset, keeper))
        self._waiting = {}

    def _around(self, offset: int, keeper: _Keeper) -> Passage:
        return self._slice(offset - keeper.before, offset + keeper.after)

    def _slice(self, start: int, end: int) -> Passage:
        start = max(start, self._recent[0].offset if self._recent else 0)
        parts = (
            block.data[max(0, start - block.offset) : max(0, end - block.offset)]
            for block in self._recent
        )
        return Passage(start, b"".join(parts))

    def _sample(self, block: bytes) -> None:
        for start in range(-self.size % self._stride, len(block), self._stride):
            self._samples.append(Passage(self.size + start, block[start : start + _SAMPLE]))
        while len(self._samples) > MAX_SAMPLES:
            self._stride *= 2
            self._samples = [kept for kept in self._samples if kept.offset % self._stride == 0]

    def _trim(self, passage: Passage) -> Passage:
        """Cuts a passage to whole lines, as half a line could hold half a number or a secret."""
        data, start, end = passage.data, 0, len(passage.data)
        if passage.offset:
            breaks = [at for mark in b"\n\r" if (at := data.find(mark, 0, 2048)) >= 0]
            start = min(breaks, default=data.find(b" ")) + 1
        if passage.end < self.size:
            end = max(data.rfind(mark, max(0, end - 2048)) for mark in b"\n\r")
            end = end if end >= 0 else max(0, data.rfind(b" "))
        return Passage(passage.offset + start, data[start:end])


def _join(passages: list[Passage]) -> Iterator[Passage]:
    offset, data = 0, bytearray()
    for passage in passages:
        if passage.offset > offset + len(data):
            yield Passage(offset, bytes(data))
            offset, data = passage.offset, bytearray()
        data += passage.data[offset + len(data) - passage.offset :]
    yield Passage(offset, bytes(data))
