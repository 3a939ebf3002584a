"""Finds the statement that made a value, by comparing two runs of the data code.

One run reads the file as it is, and the other with the guilty cell changed. After each statement
of the user's, the elements of its result that equal the value are counted. Say that the value is
-1, and the cell held 0:

                                      as it is    changed
    table = pd.read_csv(path)            40          40      (another column holds -1 too)
    table["y"] = table.stars - 1         41          40      <- the origin
    y = torch.tensor(table.y.values)      1           0
"""

from __future__ import annotations

import ast
import collections
import functools
import math
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from ..context.job_objects import attributes, is_a
from ..context.stack import is_user_file
from ..libraries.adapters import ask
from . import syntax

WHOLE_COUNTS = 3  # after that many runs of `y[i] = ...`, only `y[i]` is counted, and not all of `y`
LONG = 100  # items, past which the first ones show whether a container holds numbers at all


class Execution(NamedTuple):
    file: str
    node: ast.stmt
    number: int  # how often the statement had run before


def making_statement(
    as_it_is: Callable[[], Any], changed: Callable[[], Any], value: float
) -> Execution | None:
    """The first statement whose result holds the value less often once the cell is changed."""
    counts = _counts_during(as_it_is, value)
    others = _counts_during(changed, value) if counts else {}
    return next((each for each, count in counts.items() if count > others.get(each, 0)), None)


def _counts_during(work: Callable[[], Any], value: float) -> dict[Execution, int]:
    """How often each statement's result held the value, in the order in which they ended."""
    counts: dict[Execution, int] = {}
    executions: collections.Counter[ast.stmt] = collections.Counter()

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        is_part_of_a_statement = code.co_name.startswith("<") and code.co_name != "<module>"
        if is_part_of_a_statement or not is_user_file(code.co_filename):
            return None
        running: ast.stmt | None = None

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal running
            node = syntax.statement_at(code, frame.f_lineno) if event == "line" else None
            if running is not None and node is not running:
                number = executions[running]
                executions[running] += 1
                result = _result(running, number < WHOLE_COUNTS, frame)
                if count := _count([argument, result] if event == "return" else result, value):
                    counts[Execution(code.co_filename, running, number)] = count
            running = node
            return on_line

        return on_line

    sys.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(None)
    return counts


def _result(node: ast.stmt, is_whole: bool, frame: FrameType) -> Any:
    code = _result_code(node, is_whole)
    try:
        return code and eval(code, frame.f_globals, frame.f_locals)
    except Exception:  # the statement failed
        return None


@functools.cache
def _result_code(node: ast.stmt, is_whole: bool) -> CodeType | None:
    """An expression for what the statement has written. It calls nothing."""
    targets, suffix = syntax.targets_of(node), ""
    call = node.value if isinstance(node, ast.Expr) else None
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
        suffix = "[-1]" if call.func.attr == "append" else ""
        targets = [call.func.value] if is_whole or suffix else []
    while is_whole and not suffix and targets and isinstance(targets[0], ast.Subscript):
        table = targets[0].value
        is_indexer = isinstance(table, ast.Attribute) and table.attr in ("loc", "iloc", "at")
        targets = [table.value if isinstance(table, ast.Attribute) and is_indexer else table]
    if not targets or any(isinstance(each, ast.Call) for each in ast.walk(targets[0])):
        return None
    return compile(ast.unparse(targets[0]) + suffix, "<result>", "eval")


def _count(item: Any, value: float, depth: int = 5) -> int | None:
    """None where it holds no number at all."""
    if item is None or isinstance(item, (str, bytes)):
        return None
    if isinstance(item, (int, float)):
        return int(item == value or (math.isnan(value) and math.isnan(item)))
    if isinstance(item, (list, tuple, Mapping)):
        items = list(item.values()) if isinstance(item, Mapping) else item
    elif isinstance(item, Tensor) or is_a(item, "ndarray", "generic"):
        if isinstance(item, Tensor) or item.dtype.kind in "iuf":
            return int((item != item if math.isnan(value) else item == value).sum())
        items = item.tolist() if item.ndim else []
    else:
        items = ask(lambda each: each.arrays(item)) or list(attributes(item).values())
    if not depth or (len(items) > LONG and _count(items[:LONG], value, depth) is None):
        return None
    counts = [count for each in items if (count := _count(each, value, depth - 1)) is not None]
    return sum(counts) if counts else None
