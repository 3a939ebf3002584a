"""Each shortcut gives what the long way gives, on seeded random logs."""

import random

import pytest

from cudatriage import triage
from cudatriage.api.read_logs import MAX_DETAILED_LOGS, gather, report_on
from cudatriage.diagnosis import signature_files
from cudatriage.facts.log_facts import SearchPhrase
from cudatriage.logs.input.clean import clean, decode
from cudatriage.logs.input.sources import Source
from cudatriage.logs.input.unpack import blocks
from cudatriage.logs.parse import counting, phrase_search
from cudatriage.logs.parse.lines import split_lines
from tests.logs.crashes import (
    ASSERT_ERROR,
    CONDITION,
    KERNEL,
    TIMEOUT,
    assertion,
    flood,
    prefixed,
    read_sources,
    traceback,
)
from tests.logs.test_manglings import hard_wrap

PREFIXES = ["", "[rank{}]: ", "{}: ", "[node-1:{}]:", "2026-03-02 10:00:0{} ", "step {} loss=0.5\n"]
KERNELS = [
    KERNEL,
    "C:\\src\\Loss.cu:250: void at::native::nll<T>(T *, int) [with T = float]",
    "/tmp/cache/c5.py:41: unknown",
    "<frozen importlib._bootstrap>:883: _call",
    "unknown:0: unknown",
    "Loss.hip:250: lambda [](int)->auto::operator()(int)->auto",
]
CONDITIONS = [CONDITION, "a * b < n", "a*b<n", "out of bounds: 0 <= i", 'i < n && "too large"']
ODD_LINES = [
    assertion(condition='"only a message"'),
    assertion(condition="n\\_classes > 0"),
    assertion(condition="c != 'x'"),
    assertion(condition="x" * 501),
    assertion(condition="an Assertion inside"),
    assertion(condition="see other.cu:12: here"),
    assertion(kernel="a.cu:1: " + "k" * 800),
    assertion(kernel="a.cu:1: UserWarning"),
    assertion(kernel="notes.txt:1: k"),
    assertion()[:-1] + " [repeated 9x across cluster]\n",
    "last message repeated 4 times\n",
    f"{KERNEL}: Device-side assertion `{CONDITION}' failed.\n",
    f"{KERNEL}: global id: [3,0,0], local id: [3,0,0] Assertion `{CONDITION}` failed.\n",
    "AssertionError: see SoftMax.cu:54\n",
    "Assertion `quoted in a sentence` failed, they said\n",
]


def random_flood(rng, lines):
    """A few or many kinds, under one sort of prefix, with some lines cut or unusual."""
    prefix, damage = rng.choice(PREFIXES), rng.choice([0, 0.01, 0.06])
    kernels, conditions = rng.sample(KERNELS, 2), rng.sample(CONDITIONS, 2)
    kinds = rng.choice([1, 7, 12, 1000])
    parts = []
    for _ in range(lines):
        kernel = rng.choice(kernels).replace("250", str(250 + rng.randrange(kinds)))
        condition = rng.choice(conditions).replace("<", f"< {rng.randrange(kinds)} +")
        line = assertion(rng.randrange(64), rng.randrange(3), condition, kernel)
        if rng.random() < damage:
            cut = rng.randrange(len(line))
            line = rng.choice([line[:cut], line[cut:], *rng.sample(ODD_LINES, 4)])
        parts.append(prefix.format(rng.randrange(4)) + line)
    return "".join(parts).replace("\n", rng.choice(["\n", "\n", " "]))


def tally_of(text):
    tally, offset = counting.Tally(None), 0
    for block in blocks(iter([text.encode()])):
        tally.feed(block, offset)
        offset += len(block)
    return tally.assertions(), tally.dropped


def read_one_by_one(monkeypatch):
    monkeypatch.setattr(counting.Tally, "_skip_dropped", lambda self, text: 0)
    monkeypatch.setattr(counting, "_strays_throughout", lambda data: None)
    monkeypatch.setattr(counting.Tally, "_count_cleaned", lambda self, cleaned: False)


@pytest.mark.parametrize("seed", range(12))
def test_a_flood_of_many_kinds_counts_as_it_does_one_by_one(seed, monkeypatch):
    rng = random.Random(seed)
    text = random_flood(rng, 2500) + "\n" + random_flood(rng, 2500)
    fast = tally_of(text)
    read_one_by_one(monkeypatch)
    assert fast == tally_of(text)


@pytest.mark.parametrize("again", [None, 0, 5999])
def test_a_kept_kind_is_counted_among_thousands_that_are_dropped(again, monkeypatch):
    lines = [assertion(condition=f"n_classes > {n}") for n in range(6000)]
    if again is not None:
        lines[5900] = assertion(condition=f"n\\_classes>{again}")
    kinds, dropped = fast = tally_of("".join(lines))
    counts = {kind.condition: kind.count for kind in kinds}
    assert sum(counts.values()) + dropped == 6000
    assert counts["n_classes > 0"] == (2 if again == 0 else 1)
    read_one_by_one(monkeypatch)
    assert fast == tally_of("".join(lines))


@pytest.mark.parametrize("seed", range(6))
def test_a_wrapped_flood_counts_as_it_does_one_by_one(seed, monkeypatch):
    rng = random.Random(seed)
    prefix = PREFIXES[seed]
    lines = [prefix.format(n % 3) + assertion(n % 1024, n // 1024) for n in range(6000)]
    lines[rng.randrange(2000, 6000)] = rng.choice(
        [f"[rank77]: {assertion()}", assertion(condition="other"), *rng.sample(ODD_LINES, 2)]
    )
    text = hard_wrap(rng.randrange(40, 160))("".join(lines))
    text = text.replace("\n", rng.choice(["\n", "\r\n"]))
    fast = tally_of(text)
    read_one_by_one(monkeypatch)
    assert fast == tally_of(text)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("width", [40, 80, 132, len(f"[rank0]: {assertion(100, 10)}") - 4])
def test_a_wrapped_flood_keeps_its_count_and_ranks(width, end):
    """The last width breaks every line inside "failed"."""
    lines = [f"[rank{n % 2}]: {assertion(100 + n % 900, 10 + n // 900)}" for n in range(7000)]
    lines[5000] = f"[rank7]: {assertion(100, 10)}"
    [kind], dropped = tally_of(hard_wrap(width)("".join(lines)).replace("\n", end))
    assert (kind.condition, kind.count, dropped) == (CONDITION, 7000, 0)
    assert list(kind.printings) == [0, 1, 7]


@pytest.mark.parametrize("seed", range(20))
def test_unwrapping_gives_the_lines_back(seed):
    rng = random.Random(seed)
    width, text = rng.randrange(40, 100), flood(30)
    rows = hard_wrap(width)(text).splitlines()
    pasted = "".join(f"{row.rstrip() if seed % 2 else row}\n" for row in rows)
    assert clean(pasted) == text


def test_assertions_that_differ_by_line_are_kept_or_counted():
    lines = (assertion(kernel=f"my.cu:{n}: k") * (1 + n % 2) for n in range(1, 4001))
    report = triage("".join(lines))
    kept = [*range(1, counting.FIRST_KINDS + 1), *range(4001 - counting.LAST_KINDS, 4001)]
    assert {event.line: event.count for event in report.events} == {n: 1 + n % 2 for n in kept}
    assert f"{6000 - sum(1 + n % 2 for n in kept):,} lines are not" in report.warnings[0]


def hits_in(text, phrases):
    finder = phrase_search.Finder(list(split_lines(text, 0, None)))
    return [(phrase.id, hit) for phrase, hit in finder.hits(phrase_search.Phrases(phrases))]


@pytest.mark.parametrize("seed", range(10))
def test_zeroing_digits_changes_no_match(seed, monkeypatch):
    rng, database = random.Random(seed), signature_files.load()
    examples = [text for known in database.signatures for text in known.matches + known.near_misses]
    text = "\n".join(rng.sample(examples, 40) + flood(20).splitlines()) + "\n" + ASSERT_ERROR
    fast = hits_in(text, database.phrases())
    monkeypatch.setattr(phrase_search, "TO_ZERO", None)
    assert fast
    assert fast == hits_in(text, database.phrases())


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        (r"thread: \[7,0,0\] Assertion", 1),
        (r"\[7,0,0\] Assertion", 1),
        (r"\[\d{2},.{4} Assertion", 10),
        (r"\[(\d)\1,.{4} Assertion", 1),
        (r"\[(?P<d>\d)(?P=d),.{4} Assertion", 1),
        (r"\[[ab1-3],.{4} Assertion", 3),
        (r"cu:250:.* Assertion", 20),
        (r"cu:251:.* Assertion", 0),
    ],
)
def test_a_pattern_sees_the_digits_that_it_asks_for(pattern, count):
    phrase = SearchPhrase("ours", pattern, ("Assertion",), failure=True)
    assert len(hits_in(flood(20), [phrase])) == count


def test_decoding_still_goes_line_by_line_where_a_log_is_not_all_utf_8():
    line = "データの読み込みに失敗しました。ファイルを確認してください\n"
    assert decode(line.encode() + line.encode("shift_jis")) == line * 2
    assert decode(line.encode("iso2022_jp")) == line


def rank_log(rank, body, stamp=""):
    text = prefixed(stamp, f"rank{rank} was here\n{body}")
    return Source(f"rank{rank}.log", iter([text.encode()]), rank)


@pytest.mark.parametrize("seed", range(8))
def test_reading_later_files_in_less_detail_changes_no_report(seed):
    def sources():
        rng = random.Random(seed)
        bodies = [TIMEOUT, traceback(), flood(2), flood(2, kernel=KERNEL.replace("250", "251"))]
        for rank in range(MAX_DETAILED_LOGS + 24):
            late = rank >= MAX_DETAILED_LOGS
            progress = f"step {rank}000 loss=0.5\n" if late and rng.random() < 0.3 else ""
            stamp = f"2026-03-02 10:00:{rng.randrange(30) + 30 * (not late):02} " * (seed % 2)
            yield rank_log(rank, progress + rng.choice(bodies if late else bodies[:2]), stamp)

    database = signature_files.load()
    in_full = report_on(gather(sources(), database, any_may_lead=True), database)
    assert read_sources(sources(), database) == in_full


def test_the_last_of_many_files_leads_the_report_if_it_failed_first():
    sources = [
        rank_log(rank, flood(2) + traceback(), f"2026-03-02 10:00:{59 - (rank == 39)} ")
        for rank in range(40)
    ]
    report = read_sources(sources, signature_files.load())
    assert (report.ranks[0].rank, report.events[0].count) == (39, 80)
    assert report.excerpt[0].endswith("rank39 was here")
