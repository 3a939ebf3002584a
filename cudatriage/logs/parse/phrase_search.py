"""Finds the signatures' error messages and clues among a log's lines."""

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ahocorasick_rs import AhoCorasick, Implementation

from cudatriage.facts.log_facts import SearchPhrase, find_all, shorten
from cudatriage.logs.input.clean import TO_ZERO
from cudatriage.logs.parse.job_setup import lists_settings
from cudatriage.logs.parse.lines import Line, is_prose

_REACH = 300  # how far from its trigger word a match may extend
_ECHO = 50
_MAX_CLUE_TRIES = 200
# In a pattern: a digit that is no count as in {1,9}, a back reference, or a character by name.
_TELLS_DIGITS = re.compile(r"\d(?![\d,]*\})|\(\?P=|\\[gNpP]")
# In a pattern: a sign that it reads the part of an assertion's line where the block and thread are.
_ABOUT_THREADS = re.compile(r"(?i)block|thread|ssertion|\d,(?!\d*\})")
_COORDINATES = re.compile(r"block: \[[\d,]++\], thread: \[[\d,]++\]")
_RAY_REPEATS = re.compile(r"\[repeated (\d{1,9})x across cluster\]")
_ERROR_NAME = re.compile(r"[\w.]{0,80}(?:Error|Exception): ")


class Hit(NamedTuple):
    line: Line
    text: str
    times: int
    prose: bool


class Phrases:
    """What to look for, with the search for its words built once for all of a job's files."""

    def __init__(self, phrases: Sequence[SearchPhrase]) -> None:
        self._phrases = phrases
        self._owners = collections.defaultdict(list)
        for number, phrase in enumerate(phrases):
            for word in phrase.words:
                self._owners[word].append(number)
        self._words = list(self._owners)
        self._finder = AhoCorasick(self._words, implementation=Implementation.DFA)

    def places_in(self, text: str) -> Iterator[tuple[SearchPhrase, list[int]]]:
        """Each phrase that has words in the text, and where they are."""
        by_word = collections.defaultdict(list)
        for word, start, _ in self._finder.find_matches_as_indexes(text, overlapping=True):
            by_word[word].append(start)
        by_phrase: dict[int, list[int]] = collections.defaultdict(list)
        for word, starts in by_word.items():
            for number in self._owners[self._words[word]]:
                by_phrase[number] += starts
        return ((self._phrases[number], sorted(by_phrase[number])) for number in sorted(by_phrase))


class Finder:
    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines = lines
        self._text = "\n".join([line.text for line in lines])
        # The same offsets, for messages that were wrapped between words.
        self._flat = self._text.replace("\n", " ")
        self._zeroed = self._text.encode().translate(TO_ZERO).decode()
        self._starts = [0, *itertools.accumulate([len(line.text) + 1 for line in lines])]

    def hits(self, phrases: Phrases) -> Iterator[tuple[SearchPhrase, Hit]]:
        for phrase, places in phrases.places_in(self._flat):
            yield from ((phrase, hit) for hit in self._hits(phrase, places))

    def _hits(self, phrase: SearchPhrase, places: list[int]) -> Iterator[Hit]:
        """Every match of a failure, in order; for a clue, the first is enough."""
        done = 0
        text = self._text_for(phrase.pattern)
        for place in places if phrase.failure else places[:_MAX_CLUE_TRIES]:
            if place < done:
                continue
            near = place - _REACH if place > _REACH else 0
            window = text[near : place + _REACH]
            if span := _match(phrase.pattern, phrase.failure, window, place - near):
                start, end = near + span[0], near + span[1]
                # One message can say the same thing twice, as in "signal 11: SIGSEGV".
                line_end = self._text.find("\n", end, end + _ECHO)
                done = line_end if line_end >= 0 else end + _ECHO
                hit = self._hit(place, start, end, phrase.failure)
                if not phrase.in_settings and lists_settings(hit.line.text):
                    continue
                yield hit
                if not phrase.failure:
                    return

    def _text_for(self, pattern: str) -> str:
        """Returns the text with zeros for the digits that this pattern cannot tell apart.

        The lines of a flood, and the files of a job's ranks, are then alike, so that one cached
        search serves them all.
        """
        if not _has(_TELLS_DIGITS, pattern):
            return self._zeroed
        return self._text if _has(_ABOUT_THREADS, pattern) else self._threads_zeroed

    @functools.cached_property
    def _threads_zeroed(self) -> str:
        return _COORDINATES.sub(lambda found: self._zeroed[found.start() : found.end()], self._text)

    def _hit(self, place: int, start: int, end: int, failure: bool) -> Hit:
        first, index, last = (bisect.bisect(self._starts, at) - 1 for at in (start, place, end))
        before = self._text[max(self._starts[first], start - 600) : start]
        after = self._text[end : min(self._starts[last + 1] - 1, end + 600)]
        repeats = _RAY_REPEATS.search(after)
        quote = _lead(before) + self._flat[start:end] + after
        return Hit(
            self._lines[index],
            shorten(quote.strip("*` "), 400 if failure else 200),
            int(repeats[1]) if repeats else 1,
            failure and is_prose(before, self._text[end : end + _REACH]),
        )


@functools.cache
def _has(sign: re.Pattern[str], pattern: str) -> bool:
    return bool(sign.search(pattern))


@functools.lru_cache(maxsize=1024)
def _match(pattern: str, may_be_wrapped: bool, window: str, place: int) -> tuple[int, int] | None:
    """The match that covers the trigger word at `place`."""
    for text in (window, window.replace("\n", " ")) if may_be_wrapped else (window,):
        for match in find_all(pattern, text):
            if match.start() <= place + 1 and place < match.end():
                return match.span()
    return None


def _lead(before: str) -> str:
    """As much of what precedes a match as helps to understand it."""
    if len(before) <= 100:
        return before
    name = _ERROR_NAME.search(before, len(before) - 100)
    return before[name.start() :] if name else "... " + before[-60:].partition(" ")[2]
