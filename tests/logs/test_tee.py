import itertools
import json
import signal
import subprocess

import pytest
from hypothesis import given, settings, strategies as st

from cudatriage import triage
from cudatriage.logs.input.live import FloodFolder
from tests.logs.crashes import CRASH, assertion, flood, traceback
from tests.support import TOOL, environment

MORE_THAN_A_PIPE_HOLDS = b"step 1 loss=0.5\n" * 100_000


def fold(data, cuts=()):
    folder, edges = FloodFolder(), [0, *sorted(cuts), len(data)]
    parts = [folder.feed(data[start:end]) for start, end in itertools.pairwise(edges)]
    return b"".join(parts) + folder.finish()


@pytest.fixture
def tee():
    started = []

    def start(*options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([*TOOL, "--tee", *options], env=environment(), **pipes))
        return started[-1]

    yield start
    for tool in started:
        tool.kill()
        tool.wait()


def send(tool, data):
    tool.stdin.write(data)
    tool.stdin.flush()


def test_a_flood_is_folded_to_its_first_lines_and_a_count():
    lines = fold(f"before\n{flood(500)}after".encode()).decode().splitlines(True)
    summary = assertion(499)[:-1] + " [repeated 497x, folded by cudatriage]\n"
    assert lines == ["before\n", *flood(3).splitlines(True), summary, "after"]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 9000), max_size=12))
def test_folded_output_reads_as_the_same_crash_however_it_is_chunked(cuts):
    other = flood(9, condition="srcIndex < srcSelectDimSize")
    text = "bar\r" + flood(30) + other + flood(4) + traceback()
    folded = fold(text.encode(), cuts).decode()
    assert folded.endswith(traceback()) and folded.count("Assertion") < 30
    assert [event.count for event in triage(folded).events] == [34, 9, 1]


@settings(max_examples=100, derandomize=True, database=None)
@given(st.lists(st.binary(max_size=20) | st.sampled_from([b"Assertion ", b"\n", b"\r\n"])))
def test_anything_else_passes_at_once_and_unchanged(chunks):
    folder = FloodFolder()
    assert [folder.feed(chunk) for chunk in chunks] == chunks


def test_output_arrives_before_the_job_ends_and_the_report_goes_to_stderr(tee):
    tool = tee("--format", "json")
    send(tool, b"\r 10%\xff\0")
    assert tool.stdout.read(7) == b"\r 10%\xff\0"
    send(tool, b"\n" + flood(2000).encode())
    assert b"[repeated 1997x" in [tool.stdout.readline() for _ in range(5)][-1]
    rest, report = tool.communicate(traceback().encode(), timeout=60)
    assert (tool.returncode, rest) == (1, traceback().encode())
    assert json.loads(report)["events"][0]["count"] == 2000


def test_the_job_is_drained_after_our_reader_has_gone(tee):
    tool = tee()
    tool.stdout.close()
    send(tool, MORE_THAN_A_PIPE_HOLDS + CRASH.encode())
    tool.stdin.close()
    assert b"A class label" in tool.stderr.read()
    assert tool.wait(60) == 1


def test_the_job_is_passed_through_after_an_error_of_ours(tee):
    tool = tee("--signatures", "no-such-folder")
    assert b"no report will be made" in tool.stderr.readline()
    passed, _ = tool.communicate(MORE_THAN_A_PIPE_HOLDS * 20, timeout=60)
    assert (tool.returncode, passed) == (2, MORE_THAN_A_PIPE_HOLDS * 20)


def test_ctrl_c_gives_the_report_so_far_and_lets_the_job_finish(tee):
    tool = tee("--format", "json")
    send(tool, assertion().encode())
    tool.stdout.readline()
    tool.send_signal(signal.SIGINT)
    report = json.loads(b"".join(itertools.takewhile(b"}\n".__ne__, tool.stderr)) + b"}")
    assert report["events"][0]["family"] == "class-target"
    assert "interrupted" in report["warnings"][0]
    assert tool.communicate(b"saved a checkpoint\n", timeout=60)[0] == b"saved a checkpoint\n"
    assert tool.returncode == 1
