"""Runs again the statements that turned a data file into a dataset.

When the job opens a table, `note_opened` keeps the place in the user's code, the small variables
there and the random state. Nothing else is done for a healthy job. After a crash, a forked copy
can go on from that statement:

    table = pd.read_csv(path)                 run: it opened the file
    codes = {"basic": 0, "plus": 1}           run, once the line below needs it
    y = table.plan.map(codes)                 run: it uses `table`
    run = start_logging()                     left out: nothing that is run needs it
    model = Net(y.nunique())                  stopped at its first weight, and left out
    loader = DataLoader(TensorDataset(x, y))  run, and the dataset is offered to the caller

This is a guess at what matters, so the caller compares the new dataset with the job's own.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, takewhile
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch.nn.modules import module as module_hooks
from torch.utils.data import DataLoader

from ..context.job_objects import (
    CONTAINERS,
    MOST_COPIED_ITEMS,
    UNKNOWN,
    FrameCopy,
    StackCopy,
    attributes,
    copy_stack,
    copy_variables,
    is_random_generator,
    objects_in,
    revived,
    with_items,
)
from ..context.stack import is_user, is_user_file, walk
from ..protocol import debug_log
from ..replacing import replace_method
from ..thread_state import keep_random_state
from . import syntax

MOST_OPENINGS = 24
MOST_FRAMES = 4  # of one opening
SEARCHED_DEPTH, MOST_SEARCHED_ITEMS = 4, 30  # of a container that may hold the dataset
_DECIDES_AN_ORDER = re.compile("seed|shuffle|determinis")


@dataclass
class Opening:
    path: str
    frames: StackCopy  # innermost first, up to the library that called them
    put_back_random_state: Callable[[], None]


class _HalfBuilt(NamedTuple):
    """Stands for `self` in an `__init__`, whose attributes are wanted as they were by then."""

    kind: type
    attributes: dict[str, Any]


openings: dict[tuple[tuple[CodeType, int], ...], Opening] = {}  # by their place, earliest first


def note_opened(path: str, stack: list[FrameType]) -> None:
    """Remember the first table that the job opens at each place in its code."""
    first = next(filter(is_user, stack), None)
    frames = list(islice(takewhile(is_user, walk(first)), MOST_FRAMES))
    place = tuple((frame.f_code, frame.f_lineno) for frame in frames)
    if frames and place not in openings and len(openings) < MOST_OPENINGS:
        openings[place] = Opening(path, copy_stack(frames, MOST_COPIED_ITEMS), keep_random_state())
        for frame in openings[place].frames:
            own = revived(frame.names.get("self", UNKNOWN))
            if frame.code.co_name == "__init__" and own is not UNKNOWN:
                frame.names["self"] = _HalfBuilt(
                    type(own), copy_variables(attributes(own), MOST_COPIED_ITEMS)
                )


def _restored_variables(copies: dict[str, Any]) -> dict[str, Any]:
    """Those that can be had as they were."""
    values = {}
    for name, copied in copies.items():
        with contextlib.suppress(ReferenceError, TypeError):  # it is gone, or cannot be built
            values[name] = _restored(copied)
    return values


def _restored(copied: Any) -> Any:
    if type(copied) is _HalfBuilt:
        instance: Any = object.__new__(copied.kind)
        vars(instance).update(_restored_variables(copied.attributes))
        return instance
    if type(copied) in CONTAINERS:
        return with_items(copied, _restored)
    if revived(copied) is UNKNOWN:
        raise ReferenceError("the job has dropped it, or it was too large to copy")
    return copy.deepcopy(copied) if is_random_generator(copied) else revived(copied)


class _Finished(BaseException):
    """Ends the job's statements early. It passes through their `except Exception`."""


def _finish(value: Any) -> NoReturn:
    raise _Finished(value)


class _Returns(ast.NodeTransformer):
    """Lets a function's statement run outside the function."""

    def visit_Return(self, node: ast.Return) -> ast.AST:
        call = ast.Call(ast.Name("__finish__", ast.Load()), [node.value or ast.Constant(None)], [])
        return ast.copy_location(ast.Expr(call), node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node


class Preparation:
    """The statements of one frame, from the one that opened a file. Only for a forked copy."""

    offer: Callable[[Any], None] = staticmethod(lambda value: None)  # of the one that is running

    def __init__(self, opening: Opening, frame: FrameCopy, fallback: dict[str, Any]) -> None:
        """`fallback` holds the job's present variables, for those that were too large to keep."""
        self._opening, self._frame, self._fallback = opening, frame, fallback
        self._statements = _needed(frame, self._namespace())
        self._left_out: set[ast.stmt] | None = None  # those that failed in the first run
        _stop_models_and_loaders()

    def run(self, accepts: Callable[[Any], bool]) -> Any:
        """The first object made on the way that the caller accepts, or None."""
        accepted = []

        def offer(value: Any) -> None:
            for each in filter(accepts, objects_in(value, SEARCHED_DEPTH, MOST_SEARCHED_ITEMS)):
                accepted.append(each)
                _finish(None)

        Preparation.offer = offer
        names, failed = self._namespace(), set()
        self._opening.put_back_random_state()
        try:
            for node in (each for each in self._statements if each not in (self._left_out or ())):
                try:
                    exec(_compiled(node, self._frame.code.co_filename), names)
                except (Exception, SystemExit) as error:
                    debug_log.record("prepare the data again", error)
                    if self._left_out is not None:  # going on would use an earlier run's variables
                        return None
                    failed.add(node)
                else:
                    offer([names.get(name) for name in sorted(syntax.changed_by(node))])
        except _Finished as end:
            with contextlib.suppress(_Finished):
                offer(end.args[0])
        finally:
            Preparation.offer = lambda value: None
        self._left_out = failed if self._left_out is None else self._left_out
        return next(iter(accepted), None)

    def _namespace(self) -> dict[str, Any]:
        """At top level it is the module's own, as that is where the job's functions look."""
        frame = self._frame
        is_top_level = frame.code.co_name == "<module>"
        names = frame.globals if is_top_level else {**self._fallback, **frame.globals}
        names.update(_restored_variables(frame.names), __finish__=_finish)
        return names


@functools.cache
def _compiled(node: ast.stmt, file: str) -> CodeType:
    body = [_Returns().visit(copy.deepcopy(node))]
    return compile(ast.fix_missing_locations(ast.Module(body, [])), file, "exec")


@functools.cache
def _stop_models_and_loaders() -> None:
    def refuse(*arguments: Any) -> NoReturn:
        raise RuntimeError("only the job's data is prepared again")

    def refuse_model(module: torch.nn.Module, inputs: Any) -> None:
        if next(module.parameters(), None) is not None:  # a transform has none
            refuse()

    def offer_dataset(build: Any, loader: Any, dataset: Any, *args: Any, **options: Any) -> None:
        Preparation.offer(dataset)
        build(loader, dataset, *args, **options)

    module_hooks.register_module_parameter_registration_hook(refuse)
    module_hooks.register_module_forward_pre_hook(refuse_model)
    replace_method(DataLoader, "__init__", offer_dataset)
    replace_method(DataLoader, "__iter__", refuse)


def _needed(frame: FrameCopy, names: dict[str, Any]) -> list[ast.stmt]:
    """The statements that depend on a file, each after the others that it needs."""
    lines = {line for place in openings for code, line in place if code is frame.code}
    modules = {name for name, value in names.items() if isinstance(value, ModuleType)}
    chosen: list[ast.stmt] = []
    waiting: list[ast.stmt] = []
    from_file: set[str] = set()
    for node in syntax.statements_from(frame.code, frame.line):
        call = node.value if isinstance(node, ast.Expr) else None
        called = call.func if isinstance(call, ast.Call) else None
        sets_order = bool(called and _DECIDES_AN_ORDER.search(ast.unparse(called)))
        opens = any(node.lineno <= line <= (node.end_lineno or 0) for line in lines)
        if called and not (opens or sets_order) and syntax.root_name(called) in {*modules, "print"}:
            continue  # such as `plt.hist(y)` or `dist.barrier()`
        used = _names_used(node, names)
        if not (opens or sets_order or used & from_file):
            waiting.append(node)
            continue
        at = len(chosen)
        for earlier in waiting[::-1]:
            if (syntax.changed_by(earlier) - modules) & used:
                used |= _names_used(earlier, names)
                waiting.remove(earlier)
                chosen.insert(at, earlier)
        chosen.append(node)
        from_file |= syntax.changed_by(node) - modules
    return chosen


def _names_used(node: ast.stmt, names: dict[str, Any]) -> set[str]:
    """With the globals that are named in the user's functions and classes among them."""
    used = [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
    for name in used:
        value = names.get(name)
        for member in vars(value).values() if isinstance(value, type) else [value]:
            if isinstance(member, FunctionType) and is_user_file(member.__code__.co_filename):
                used += set(member.__code__.co_names).difference(used)
    return set(used)
