"""The objects that the job's frames held at one moment. Unlike the frames, they outlast it.

`JobObjects` holds them all, for a job that has failed. `copy_stack` is for a healthy one: it copies
each frame's position and its small values, and holds the rest weakly, so that the job frees what it
would have freed.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.nn import Module

from .stack import LiveFrames, copy_of_locals, is_user, package_of

UNKNOWN: Any = object()
MOST_ITEMS = 50  # of a dict of splits or of loaders
MOST_COPIED_ITEMS, MOST_COPIED_BYTES = 500, 10_000  # in one variable, and in one item
DEEPEST = 8
CONTAINERS = (list, tuple, set, dict, collections.defaultdict, collections.OrderedDict)
SCALARS = (int, float, bool, str, type(None))
_PLAIN = (*SCALARS, bytes, range, slice, PurePath)


class Scope(NamedTuple):
    package: str
    function: str
    names: dict[str, Any]


@dataclass
class JobObjects:
    variables: dict[str, Any] = field(default_factory=dict)  # the user's, outermost first
    scopes: list[Scope] = field(default_factory=list)  # of the libraries, innermost first
    modules: list[Module] = field(default_factory=list)  # the running ones, outermost first

    @classmethod
    def of(cls, stack: LiveFrames, modules: list[Module]) -> JobObjects:
        variables: dict[str, Any] = {}
        for frame in filter(is_user, reversed(stack)):
            for name, value in _named_in(frame):
                variables.setdefault(name, value)
        libraries = (frame for frame in stack if not is_user(frame))
        scopes = [Scope(package_of(f), f.f_code.co_name, dict(f.f_locals)) for f in libraries]
        return cls(variables, scopes, modules)

    def running(self, package: str, *functions: str) -> Scope | None:
        """The innermost call of one of these functions."""
        found = (each for each in self.scopes if each.package == package)
        return next((each for each in found if each.function in functions), None)

    def instances(self, class_name: str) -> list[Any]:
        """The objects of a class that the job holds, or that those hold, the running ones first."""
        near = [
            *self.modules,
            *(s.names.get("self") for s in self.scopes),
            *self.variables.values(),
        ]
        held = [item for each in near for item in attributes(each).values()]
        found = (each for each in (*near, *held) if is_a(each, class_name))
        return list({id(each): each for each in found}.values())

    def name_of(self, value: Any) -> str | None:
        names = (name for name, each in self.variables.items() if each is value)
        return next((name for name in names if name != "self"), None)


def is_a(value: Any, *class_names: str) -> bool:
    """isinstance, for a class that we must not import."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def attributes(value: Any) -> dict[str, Any]:
    """Read without running any code of the object's. A class or a Python module has none."""
    if is_a(value, "type", "module"):
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _named_in(frame: FrameType) -> Iterator[tuple[str, Any]]:
    for name, value in {**frame.f_globals, **frame.f_locals}.items():
        if not name.startswith("_"):
            yield name, value
            if isinstance(value, dict) and len(value) <= MOST_ITEMS:
                items: Mapping[Any, Any] = dict(dict.items(value))
                yield from ((f'{name}["{k}"]', v) for k, v in items.items() if isinstance(k, str))
            elif name == "self":
                yield from ((f"self.{key}", item) for key, item in attributes(value).items())


def objects_in(value: Any, depth: int, most: int, closed: tuple[str, ...] = ()) -> Iterator[Any]:
    """The value and all that it holds, nearest first, as far as the `most` first items of each.

    An object of one of the `closed` classes is not looked into.
    """
    found, seen = [(value, depth)], {id(value)}
    for each, left in found:
        yield each
        if left and not is_a(each, *closed):
            held = each if isinstance(each, (list, tuple, dict)) else attributes(each)
            items = itertools.islice(held.values() if isinstance(held, dict) else held, most)
            new = {id(item): item for item in items if id(item) not in seen}
            seen.update(new)
            found += ((item, left - 1) for item in new.values())


class FrameCopy(NamedTuple):
    code: CodeType
    instruction: int
    line: int
    names: dict[str, Any]  # read them with `revived`
    globals: dict[str, Any]


StackCopy = list[FrameCopy]  # innermost first


def copy_stack(frames: list[FrameType], most_items: int) -> StackCopy:
    """Copy the containers that have at most `most_items`. With 0, no variable is read at all."""
    copies = []
    for frame in frames:
        names = copy_variables(copy_of_locals(frame), most_items) if most_items else {}
        copies.append(
            FrameCopy(frame.f_code, frame.f_lasti, frame.f_lineno, names, frame.f_globals)
        )
    return copies


def copy_variables(names: dict[str, Any], most_items: int) -> dict[str, Any]:
    """Copy what is small, and refer weakly to the rest. What allows neither becomes UNKNOWN."""
    own = (name for name in names if not name.startswith("__"))
    return {name: _copied(names[name], most_items, DEEPEST, [MOST_COPIED_ITEMS]) for name in own}


def _copied(value: Any, most_items: int, depth: int, room: list[int]) -> Any:
    kind = type(value)
    if kind in CONTAINERS and depth and len(value) <= min(most_items, room[0]):
        room[0] -= len(value)
        return with_items(value, lambda item: _copied(item, most_items, depth - 1, room))
    if kind in SCALARS or issubclass(kind, _PLAIN) or is_a(value, "generic", "dtype", "device"):
        return value if sys.getsizeof(value) <= MOST_COPIED_BYTES else UNKNOWN
    if is_random_generator(value):
        with contextlib.suppress(TypeError):  # an older torch cannot copy its own
            return copy.deepcopy(value)
    return weakref.ref(value) if kind.__weakrefoffset__ else UNKNOWN


def with_items(container: Any, change: Callable[[Any], Any]) -> Any:
    """A new one of the CONTAINERS, with each item and key changed."""
    if not isinstance(container, dict):
        return type(container)(map(change, list(container)))
    factory = [container.default_factory] if isinstance(container, collections.defaultdict) else []
    pairs = [(change(key), change(item)) for key, item in list(container.items())]
    return type(container)(*factory, pairs)  # type: ignore[call-overload]


def is_random_generator(value: Any) -> bool:
    """By its package too, since a GAN has a class `Generator` of its own."""
    kind = type(value)
    is_named_so = kind.__name__ in ("Random", "RandomState", "Generator")
    return is_named_so and kind.__module__.partition(".")[0] in ("random", "numpy", "torch")


def revived(value: Any) -> Any:
    """The object behind a copied value, or UNKNOWN if the job has dropped it."""
    if type(value) is not weakref.ref:
        return value
    alive = value()
    return UNKNOWN if alive is None else alive
