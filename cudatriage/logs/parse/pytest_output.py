"""Reads what pytest prints: its long tracebacks, and the names of the tests that the GPU failed."""

import re
from collections.abc import Iterable, Iterator

from cudatriage.logs.parse.lines import Line

_HEADING = re.compile(r"_+ (?:ERROR at \w+ of )?((?:Test|\w+\.test|test).{0,300}?) _+")
_DIVIDER = re.compile(r"[_ ]{20,}")
_PLACE = re.compile(r"(\S{1,400}\.py):(\d{1,7}):(?: [A-Z]\w*)?")
_ERROR_MARK = re.compile(r"(?:^|\s)E {3}")
_SUMMARY = re.compile(r"(?:FAILED|ERROR) (\S+\.py::.{1,300}?) - ")
_DEAD_DEVICE = re.compile(
    r"Error: (?:CUDA|HIP) e(?:rror: (?:device-side|an illegal|unspecified)"
    r"|(?!rror: o)[\w: -]{0,22}\.\.\.)"  # cut short, unless it begins as "out of memory" does
)


def as_plain_tracebacks(lines: Iterable[Line]) -> list[Line]:
    """pytest puts each place below its source and its error. This puts it above, as Python does.

        def test_lookup():                File "test_a.py", line 9, in test_lookup
            table(ids)               ->   table(ids)
    E       RuntimeError: CUDA error      RuntimeError: CUDA error
    test_a.py:9: RuntimeError
    """
    plain: list[Line] = []
    start = None  # of the present entry
    for line in lines:
        if start is not None and (place := _PLACE.fullmatch(line.text)):
            plain[start:] = _entry(plain[start:], place[1], place[2])
            start = None
        elif not line.text.startswith("_"):
            plain.append(line)
        elif _HEADING.fullmatch(line.text):
            plain.append(line._replace(text="Traceback (most recent call last):"))
            start = len(plain)
        else:
            plain.append(line)
            start = len(plain) if _DIVIDER.fullmatch(line.text) else start
    return plain


def _entry(lines: list[Line], file: str, number: str) -> Iterator[Line]:
    end = next((at for at, line in enumerate(lines) if _ERROR_MARK.search(line.whole)), len(lines))
    source = lines[:end][::-1]
    function = next((m[1] for line in source if (m := re.match(r"def (\w+)", line.text))), None)
    # The listing ends with the statement that failed, which may run over several lines.
    for call in [line for line in source if re.search(r"\w[(\[]", line.text)][:1] or source[:1]:
        yield call._replace(
            text=f'File "{file}", line {number}' + (f", in {function}" if function else "")
        )
        yield call
    yield from lines[end:]


def dead_tests(lines: Iterable[Line]) -> list[str]:
    """The first two. The summary names them in full, but cuts their errors to fit the terminal."""
    in_full: list[str] = []
    dead: dict[str, None] = {}  # a set that keeps its order
    current = None
    for line in lines:
        if summary := _SUMMARY.match(line.text):
            current = summary[1]
            in_full.append(current)
        elif heading := _HEADING.fullmatch(line.text):
            current = heading[1]
        if current and _DEAD_DEVICE.search(line.text):
            dead[current] = None
    full_names = {name.partition("::")[2].replace("::", "."): name for name in reversed(in_full)}
    return list(dict.fromkeys(full_names.get(name, name) for name in dead))[:2]
