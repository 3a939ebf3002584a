"""One pass over a log: count its assertions, keep its telling passages, then read those."""

import bisect
import collections
import functools
import itertools
from collections.abc import Iterator, Sequence

from cudatriage.facts.log_facts import (
    LogFacts,
    PrintedStack,
    SavedReport,
    SearchPhrase,
    Sighting,
    shorten,
)
from cudatriage.logs.input.clean import clean, decode
from cudatriage.logs.input.sources import Source
from cudatriage.logs.input.unpack import BLOCK, blocks, open_document, unpack
from cudatriage.logs.parse import job_setup
from cudatriage.logs.parse.counting import FIRST_KINDS, LAST_KINDS, MAX_RANKS, Tally
from cudatriage.logs.parse.excerpt import excerpt
from cudatriage.logs.parse.lines import Line, split_lines
from cudatriage.logs.parse.metrics import MetricReader
from cudatriage.logs.parse.passages import HEAD, TAIL, Passage, Passages, Triggers
from cudatriage.logs.parse.phrase_search import Finder, Phrases
from cudatriage.logs.parse.pytest_output import as_plain_tracebacks, dead_tests
from cudatriage.logs.parse.tracebacks import read_stacks

FIRST_STACKS, LAST_STACKS = 24, 8
OPENING_LINES, CLOSING_LINES = 60, 30
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 27)])


class ReadLog:
    """One log's `facts`. Those that a job needs from few of its files are added on request."""

    def __init__(
        self, facts: LogFacts, passages: list[Passage], phrases: Phrases, rank: int | None
    ) -> None:
        self.facts = facts
        self._passages = [
            list(split_lines(clean(decode(passage.data)), passage.offset, rank))
            for passage in passages
        ]
        lines = self._lines = list(itertools.chain.from_iterable(self._passages))
        facts.empty = not lines and not facts.assertions
        for line in lines:
            if line.rank is not None and len(facts.ranks) < MAX_RANKS:
                facts.ranks[line.rank] = facts.ranks.get(line.rank) or line.host
        self._failures = _find_phrases(facts, lines, phrases)
        stacks = [s for found in self._passages for s in read_stacks(as_plain_tracebacks(found))]
        facts.stacks = _keep_stacks(stacks, self._failures)
        text = self._text = "\n".join([line.text for line in lines])
        facts.environment = job_setup.read_environment(text)
        facts.variables = job_setup.read_variables(text)
        facts.command = job_setup.read_command(text)

    def add_history(self) -> None:
        """The metrics, and how far the job got."""
        facts, history = self.facts, MetricReader()
        for lines in self._passages:
            history.read(lines)
        facts.metrics, facts.progress = history.series, history.progress
        facts.seconds_run = job_setup.seconds_in(facts.progress.text) if facts.progress else None

    def add_surroundings(self) -> None:
        """The excerpt, and what the next step depends on."""
        facts = self.facts
        facts.checkpoint = job_setup.last_checkpoint(self._text)
        facts.dead_tests = dead_tests(self._lines)
        failed = {name for names in self._failures.values() for name in names}
        printings = [found.printings for found in facts.assertions]
        printings += [facts.sightings[name].printings for name in failed]
        starts = [min(printing.position for printing in ranks.values()) for ranks in printings]
        facts.excerpt = excerpt(self._lines, starts)
        facts.first_lines = _joined(self._lines[:OPENING_LINES])
        if starts:
            facts.last_lines = _joined(_last_lines(self._lines, min(starts), facts.stacks))


class LogReader:
    """Reads the files of one job, which share the searches that take time to build."""

    def __init__(self, phrases: Sequence[SearchPhrase]) -> None:
        self._all_phrases = phrases
        self._phrases = Phrases(phrases)

    @functools.cached_property
    def _triggers(self) -> Triggers:
        return Triggers(self._all_phrases)

    def read(self, source: Source) -> ReadLog | SavedReport:
        """The facts in one input, or the report that it turns out to be."""
        facts = LogFacts(source.name)
        chunks = unpack(source.name, source.chunks, facts.warnings)
        content = open_document(source.name, chunks, facts.warnings)
        if isinstance(content, SavedReport):
            return content
        tally = Tally(source.rank)
        chosen, size = self._scan(blocks(content), tally)
        facts.assertions = tally.assertions()
        log = ReadLog(facts, chosen, self._phrases, source.rank)
        facts.warnings += _limits(facts, chosen, size, tally.dropped)
        return log

    def _scan(self, content: Iterator[bytes], tally: Tally) -> tuple[list[Passage], int]:
        """Feeds the tally. Returns the passages to read closely, and the size of the whole."""
        first = next(content, b"")
        if len(first) <= HEAD + TAIL:  # only the last block can be so short
            tally.feed(first, 0)
            return [Passage(0, first)], len(first)
        _keep_freed_memory()
        passages = Passages(self._triggers)
        for block in itertools.chain([first], content):
            passages.feed(block, tally.feed(block, passages.size))
        return passages.finish(), passages.size


def _keep_freed_memory() -> None:
    """Stops glibc from returning each freed block to the system, only to ask for it again.

    It keeps up to twice the largest allocation freed so far. This one is never touched, so it
    costs nothing, and it saves 60,000 page faults a gigabyte.
    """
    bytes(16 * BLOCK)


def _find_phrases(facts: LogFacts, lines: list[Line], phrases: Phrases) -> dict[int, set[str]]:
    """Fills in the sightings. Returns the failures that each line holds, by its position."""
    failures = collections.defaultdict(set)
    for phrase, hit in Finder(lines).hits(phrases):
        if hit.prose:
            facts.mention = facts.mention or hit.text
            continue
        sighting = facts.sightings.setdefault(phrase.id, Sighting(hit.text))
        sighting.count += hit.times
        if hit.line.rank not in sighting.printings and len(sighting.printings) < MAX_RANKS:
            sighting.printings[hit.line.rank] = hit.line.printing()
        if phrase.failure:
            failures[hit.line.position].add(phrase.id)
    return failures


def _last_lines(lines: list[Line], failure: int, stacks: list[PrintedStack]) -> list[Line]:
    """Returns the lines before the failure and its traceback, less settings, then its own line."""
    around = (s for s in stacks if s.position <= failure <= (s.exception_position or -1))
    start = min((stack.position for stack in around), default=failure)
    first, own = (
        max(0, bisect.bisect(lines, at, key=lambda line: line.position) - 1)
        for at in (start, failure)
    )
    before = lines[max(0, first - CLOSING_LINES) : first]
    return [line for line in before if not job_setup.lists_settings(line.text)] + lines[
        own : own + 1
    ]


def _joined(lines: list[Line]) -> str:
    """Joins lines with their prefixes, which often name the program."""
    return "\n".join(shorten(line.whole, 600) for line in lines)


def _keep_stacks(stacks: list[PrintedStack], failures: dict[int, set[str]]) -> list[PrintedStack]:
    """The first and last few of each kind, so that no kind crowds out another."""
    kinds = collections.defaultdict(list)
    for stack in stacks:
        if stack.exception_position is not None:
            stack.failures = failures.get(stack.exception_position, set())
        kinds[bool(stack.failures), bool(stack.frames), stack.style].append(stack)
    for alike in kinds.values():
        del alike[FIRST_STACKS:-LAST_STACKS]
    return sorted((stack for alike in kinds.values() for stack in alike), key=lambda s: s.position)


def _limits(facts: LogFacts, passages: list[Passage], size: int, dropped: int) -> Iterator[str]:
    head = passages[0].data[:4096]
    has_controls = len(head) - len(head.translate(None, _CONTROL_BYTES)) > len(head) / 25
    if has_controls or (len(head) == 4096 and b" " not in head and b"\n" not in head):
        yield f"{facts.name} looks like binary data, not a log."
    if dropped:
        yield (
            f"{facts.name} holds more distinct assertions than are kept: the first "
            f"{FIRST_KINDS} and the last {LAST_KINDS} are shown, and {dropped:,} lines are not."
        )
    if len(passages) > 1 and any(seen.count > 20 for seen in facts.sightings.values()):
        yield (
            f"{facts.name} ({size / 1e6:,.1f} MB) repeats its errors. Assertions are counted in "
            "full; of other errors and tracebacks, only the first and last few were read."
        )
