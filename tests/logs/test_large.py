"""Logs of many blocks: counts stay exact, and what is kept stays bounded."""

import json
import random
import tracemalloc

import pytest

from cudatriage import triage
from cudatriage.diagnosis import signature_files
from cudatriage.logs.input.sources import Source
from cudatriage.logs.parse import counting
from cudatriage.logs.parse.passages import WORDS_PER_FINDER, Triggers
from tests.logs.crashes import (
    CONDITION,
    CRASH,
    CRASH_ESSENTIALS,
    KERNEL,
    assertion,
    essentials,
    flood,
    read_bytes,
    read_sources,
    traceback,
)
from tests.logs.test_manglings import docker_json, each_line, hard_wrap

OTHER = "srcIndex < srcSelectDimSize"
LINES = 9000


def training(steps, start=0):
    return "".join(
        f"step {n} loss={2 - n / 1e6:.5f} lr=1e-4\n" for n in range(start, start + steps)
    )


def counts(report):
    return {(e.line, e.condition): e.count for e in report.events if e.condition}


@pytest.mark.parametrize(
    "change",
    [
        str,
        lambda text: text.replace("\n", " "),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("`", ""),
        each_line(lambda line: f"[rank{len(line) % 3}]: {line}\nstep 1 loss=0.5"),
        each_line(docker_json),
        each_line(lambda line: f"{KERNEL}: Device-side assertion `{CONDITION}' failed."),
        hard_wrap(74),
    ],
    ids=["plain", "one-line", "crlf", "no-backticks", "mixed", "docker", "rocm", "wrapped"],
)
def test_a_flood_is_counted_exactly(change):
    report = triage(change(flood(LINES)))
    assert counts(report) == {(250, CONDITION): LINES}
    assert len(report.excerpt) <= 80


@pytest.mark.parametrize("seed", range(6))
def test_whatever_hides_in_a_flood_is_counted_too(seed):
    rng = random.Random(seed)
    end = rng.choice(["\n", " "])
    odd_ones = [
        ((251, CONDITION), 1, assertion(kernel=KERNEL.replace("250", "251"))),
        ((250, OTHER), 1, assertion(condition=OTHER)),
        ((250, CONDITION), 9, assertion()[:-1] + " [repeated 9x across cluster]\n"),
        ((250, CONDITION), 0, "AssertionError: see SoftMax.cu:54\n"),
    ]
    lines, expected = flood(LINES).splitlines(True), {(250, CONDITION): LINES}
    for _ in range(rng.choice([1, 5, 60])):
        key, count, line = rng.choice(odd_ones)
        lines.insert(rng.randrange(LINES), line)
        expected[key] = expected.get(key, 0) + count
    assert counts(triage("".join(lines).replace("\n", end))) == expected


def test_a_rank_that_prints_once_in_a_flood_is_listed():
    lines = [f"[rank{n % 2}]: {assertion(n % 1024)}" for n in range(LINES)]
    lines[6000] = f"[rank12]: {assertion()}"
    event = triage("".join(lines)).events[0]
    assert (event.ranks, event.count, event.launches_complete) == ((0, 1, 12), LINES, False)


def test_a_line_number_in_a_one_line_flood_is_no_rank():
    assert triage(flood(LINES).replace("\n", " ")).events[0].ranks == ()


def test_a_crash_in_the_middle_is_found_with_its_traceback():
    assert essentials(triage(training(30000) + CRASH + training(30000))) == CRASH_ESSENTIALS


@pytest.mark.parametrize("shift", range(0, len(CRASH), 211))
def test_a_crash_across_a_block_boundary(shift):
    filler = "x" * 99 + "\n"
    before = (filler * 3000)[-((1 << 18) - shift) :]
    assert essentials(triage(before + CRASH + filler * 6000)) == CRASH_ESSENTIALS


def test_the_report_does_not_depend_on_how_the_bytes_arrive():
    data = (training(20000) + flood(4000) + CRASH).encode()
    assert read_bytes(data, chunk=4093) == read_bytes(data, chunk=1 << 20)


def test_a_long_history_is_sampled_and_keeps_the_step_where_it_diverged():
    nans = "".join(f"step {n} loss=nan\n" for n in range(40000, 90000))
    loss = triage(training(40000) + nans + CRASH.partition("\n")[2]).metrics[0]
    assert (loss.name, loss.axis, loss.diverged_at) == ("loss", "step", 40000)
    assert 50 < len(loss.points) <= 200
    assert (loss.points[0], loss.points[-1]) == ((0, 2.0), (89999, "nan"))


def test_too_many_distinct_assertions_keep_the_first_and_last_and_say_so():
    many = "".join(assertion(condition=f"x < {n}", kernel="my.cu:1: k") for n in range(3000))
    report = triage(many + CRASH)
    kept = [event.condition for event in report.events if event.condition]
    assert (kept[0], kept[-1]) == ("x < 0", CONDITION)
    assert len(kept) == counting.FIRST_KINDS + counting.LAST_KINDS
    assert f"{3001 - len(kept):,} lines are not" in report.warnings[0]


def test_the_excerpt_marks_what_was_skipped():
    words = "".join(f"{chr(97 + n % 23) * 3}{chr(97 + n % 19)} {'-' * 90}\n" for n in range(9000))
    excerpt = triage(words + f"step 1 {'.' * 90}\n" * 3000 + CRASH).excerpt
    folded = excerpt.index("[... more lines like these ...]")
    assert "[...]" in excerpt[1:folded]
    assert excerpt[-1] == CRASH.splitlines()[-1]


def test_the_crash_is_found_after_thousands_of_other_tracebacks():
    report = triage(traceback("load(path)", "KeyError: 'image'\n") * 8000 + CRASH)
    assert essentials(report) == CRASH_ESSENTIALS


@pytest.mark.parametrize(
    "unit",
    [b"a", b"\0", random.Random(0).randbytes(4099), b"ValueError: nan" + b" " * 900 + b"\n"],
    ids=range(4),
)
def test_memory_does_not_grow_with_the_input(unit):
    chunk = unit * ((1 << 18) // len(unit))

    def peak(chunks):
        source = Source("big", iter([b"start\n", *[chunk] * chunks, b"\n" + CRASH.encode()]))
        tracemalloc.start()
        report = read_sources([source], signature_files.load())
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert essentials(report) == CRASH_ESSENTIALS
        return used

    assert peak(40) - peak(10) < 30 * len(chunk) / 3


def test_a_json_record_with_a_schema_version_is_not_taken_for_a_report():
    records = [json.dumps({"schema_version": 2, "message": line}) for line in CRASH.splitlines()]
    assert essentials(triage("\n".join(records))) == CRASH_ESSENTIALS


def test_the_built_in_trigger_words_fit_one_fast_search():
    words = Triggers(signature_files.load().phrases()).words
    assert len(words) <= WORDS_PER_FINDER
    assert min(map(len, words)) >= 4  # a shorter one makes the search twice as slow
