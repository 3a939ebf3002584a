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
import collections
import contextlib
import copy
import functools
import random
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch
from torch.nn.modules import module as module_hooks
from torch.utils.data import DataLoader

from ..context.job_objects import attributes, is_a
from ..context.stack import copy_of_locals, is_user, is_user_file, walk
from ..protocol import debug_log
from ..replacing import replace_method
from . import syntax

MOST_OPENINGS = 24
MOST_FRAMES = 4  # of one opening
MOST_KEPT_ITEMS = 500  # in one variable
MOST_KEPT_BYTES = 10_000  # in one item
MOST_SEARCHED_ITEMS = 30  # of a container that may hold the dataset
_CONTAINERS = (list, tuple, set, dict, collections.defaultdict, collections.OrderedDict)
_PLAIN = "NoneType int float str bytes range slice PurePath generic dtype device".split()
_DECIDES_AN_ORDER = re.compile("seed|shuffle|determinis")
Restore = Callable[[], Any]  # gives a variable's value as it was


@dataclass
class PausedFrame:
    """One of the user's frames, at the moment when a call within it opened a file."""

    code: CodeType
    line: int
    globals: dict[str, Any]
    variables: dict[str, Restore]


@dataclass
class Opening:
    path: str
    frames: list[PausedFrame]  # innermost first, up to the library that called them
    random_states: list[tuple[Callable[[Any], Any], Any]]  # each with the function that sets it


openings: dict[tuple[tuple[CodeType, int], ...], Opening] = {}  # by their place, earliest first


def note_opened(path: str, stack: list[FrameType]) -> None:
    """Remember the first table that the job opens at each place in its code."""
    first = next(filter(is_user, stack), None)
    frames = list(islice(takewhile(is_user, walk(first)), MOST_FRAMES))
    place = tuple((frame.f_code, frame.f_lineno) for frame in frames)
    if frames and place not in openings and len(openings) < MOST_OPENINGS:
        states: list[Any] = [
            (random.setstate, random.getstate()),
            (torch.set_rng_state, torch.get_rng_state()),
        ]
        if numpy_random := sys.modules.get("numpy.random"):
            states.append((numpy_random.set_state, numpy_random.get_state()))
        openings[place] = Opening(path, list(map(_paused, frames)), states)


def _paused(frame: FrameType) -> PausedFrame:
    names = copy_of_locals(frame)
    variables = _kept_variables(names)
    if frame.f_code.co_name == "__init__" and "self" in names:  # it is still being built
        own = _kept_variables(attributes(names["self"]))
        variables["self"] = functools.partial(_rebuilt, type(names["self"]), own)
    return PausedFrame(frame.f_code, frame.f_lineno, frame.f_globals, variables)


def _kept_variables(names: dict[str, Any]) -> dict[str, Restore]:
    kept = {}
    for name, value in list(names.items()):
        with contextlib.suppress(StopIteration, TypeError):  # it is too large, or has no weakref
            if not name.startswith("__"):
                kept[name] = _kept(value, iter(range(MOST_KEPT_ITEMS)))
    return kept


def _kept(value: Any, allowance: Iterator[int]) -> Restore:
    """Copy what is small, and refer weakly to the rest, so that the job frees what it would."""
    next(allowance)
    kind = type(value)
    if kind in _CONTAINERS and isinstance(value, dict):
        pairs = [_kept(pair, allowance) for pair in value.items()]
        factory = [value.default_factory] if isinstance(value, collections.defaultdict) else []
        return lambda: kind(*factory, [pair() for pair in pairs])
    if kind in _CONTAINERS:
        items = [_kept(item, allowance) for item in value]
        return lambda: kind(item() for item in items)
    if is_a(value, "Random", "RandomState", "Generator"):
        return functools.partial(copy.deepcopy, copy.deepcopy(value))
    if is_a(value, *_PLAIN) and sys.getsizeof(value) <= MOST_KEPT_BYTES:
        return lambda: value
    return functools.partial(_living, weakref.ref(value))


def _living(reference: weakref.ref[Any]) -> Any:
    if (value := reference()) is None:
        raise ReferenceError("the job has dropped it")
    return value


def _restored(variables: dict[str, Restore]) -> dict[str, Any]:
    values = {}
    for name, restore in variables.items():
        with contextlib.suppress(ReferenceError, TypeError):  # it is gone, or cannot be built
            values[name] = restore()
    return values


def _rebuilt(kind: type, own: dict[str, Restore]) -> Any:
    instance: Any = object.__new__(kind)
    vars(instance).update(_restored(own))
    return instance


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

    def __init__(self, opening: Opening, frame: PausedFrame, fallback: dict[str, Any]) -> None:
        """`fallback` holds the job's present variables, for those that were too large to keep."""
        self._opening, self._frame, self._fallback = opening, frame, fallback
        self._statements = _needed(frame, self._namespace())
        self._left_out: set[ast.stmt] | None = None  # those that failed in the first run
        _stop_models_and_loaders()

    def run(self, accepts: Callable[[Any], bool]) -> Any:
        """The first object made on the way that the caller accepts, or None."""
        accepted = []

        def offer(value: Any) -> None:
            for each in filter(accepts, _objects_in(value)):
                accepted.append(each)
                _finish(None)

        Preparation.offer = offer
        names, failed = self._namespace(), set()
        for set_state, state in self._opening.random_states:
            set_state(state)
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
        names.update(_restored(frame.variables), __finish__=_finish)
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


def _objects_in(value: Any, depth: int = 4) -> Iterator[Any]:
    yield value
    items = value if isinstance(value, (list, tuple)) else None
    if items is None:
        items = list((value if isinstance(value, dict) else attributes(value)).values())
    for item in items[:MOST_SEARCHED_ITEMS] if depth else ():
        yield from _objects_in(item, depth - 1)


def _needed(frame: PausedFrame, names: dict[str, Any]) -> list[ast.stmt]:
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
