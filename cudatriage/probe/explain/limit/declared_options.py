"""Ends a limit's path at a command-line option, with the line that declares it, or in a file."""

from __future__ import annotations

import ast
import dataclasses
import functools
import linecache
import sys
from collections.abc import Iterator
from typing import Any

from ...context.stack import is_user_file, source_line
from ...libraries.adapters import LENGTH_SETTINGS
from ...protocol.code_owner import is_installed
from ...protocol.pinpoint import Frame
from .flows import LOST, Flow, Follower, Goal, SizeOf
from .outside_settings import config_key, typed_option
from .scopes import FUNCTIONS, CodeMoment, ancestors, called_name, linked_tree

_DECLARATIONS = ("add_argument", "add_option", "option", "DEFINE_integer")


def spellings(goal: Goal) -> Iterator[Goal]:
    """The goal, and the same as a list's length where a library lets one be given for it."""
    yield goal
    if goal.path[-1] in LENGTH_SETTINGS:
        yield Goal(goal.value, (*goal.path[:-1], LENGTH_SETTINGS[goal.path[-1]], SizeOf(0)))


def in_file(goal: Goal) -> Flow | None:
    setting = config_key(goal.keys, goal.value, is_list=goal.keys != goal.path)
    if setting is None or setting.file is None or setting.line is None:
        return None
    code = source_line(setting.file, setting.line)
    return Flow((Frame(setting.file, setting.line, code=code),), setting)


def typed(scope: CodeMoment, goal: Goal) -> Flow | None:
    """The option that was typed with this value, under any of its declared names."""
    if goal.keys != goal.path or not goal.path:
        return None
    for home, call, flags in _declarations(goal.path[-1], scope):
        options = (typed_option((_key_of(flag),), goal.value) for flag in flags)
        if setting := next(filter(None, options), None):
            return Flow((), setting).through(home, call)
    setting = typed_option(goal.path, goal.value)
    return Flow((), setting) if setting else None


def parsed(search: Follower, scope: CodeMoment, goal: Goal) -> Flow | None:
    """The option that was typed, or else its declared default."""
    if flow := typed(scope, goal):
        return flow
    rest = Goal(goal.value, goal.path[len(goal.keys) :])
    for home, call, flags in _declarations(goal.keys[-1], scope) if goal.keys else ():
        defaults = [each.value for each in call.keywords if each.arg == "default"]
        defaults += call.args[1:2] if called_name(call).startswith("DEFINE") else []
        for default in defaults:
            flow = search.follow(default, home, rest)
            if flow and flow.setting and flow.setting.kind == "constant" and not rest.path:
                flag = max(flags, key=len)
                flag = flag if flag.startswith("-") else f"--{flag}"
                setting = dataclasses.replace(flow.setting, kind="option", name=flag)
                return flow._replace(setting=setting)
            if flow:
                return flow
    return None


def overwriting(flow: Flow | None, keys: tuple[Any, ...]) -> Flow | None:
    """Note the typed option that an assignment to a parsed option makes void."""
    if flow is None or flow.setting is None or flow.setting.typed or len(keys) != 1:
        return flow
    option = typed_option(keys)
    name = option.name if option else None
    return flow._replace(setting=dataclasses.replace(flow.setting, overwrites=name))


def _key_of(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _declarations(key: Any, scope: CodeMoment) -> list[tuple[CodeMoment, ast.Call, list[str]]]:
    """The calls that declare the option: those in the scope's file, or else the user's only one."""
    own = _declared_in(scope.file, scope.globals, key) if scope.is_users else []
    found = own or [
        declaration
        for file, names in _users_modules(len(sys.modules)).items()
        for declaration in _declared_in(file, names, key)
    ]
    return found if len(found) == 1 else []


@functools.lru_cache(maxsize=1)
def _users_modules(imported: int) -> dict[str, dict[str, Any]]:
    """The globals of each, by its file. It is worked out again once more has been `imported`."""
    modules = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    files = {names["__file__"]: names for names in modules if type(names.get("__file__")) is str}
    return {
        file: names
        for file, names in files.items()
        if file.endswith(".py") and not is_installed(file) and is_user_file(file)
    }


@functools.lru_cache(maxsize=1024)
def _declaring_calls(file: str) -> list[ast.Call]:
    has_one = any(name in line for line in linecache.getlines(file) for name in _DECLARATIONS)
    nodes = ast.walk((has_one and linked_tree(file)) or ast.Pass())
    return [n for n in nodes if isinstance(n, ast.Call) and called_name(n) in _DECLARATIONS]


def _declared_in(
    file: str, names: dict[str, Any], key: Any
) -> list[tuple[CodeMoment, ast.Call, list[str]]]:
    found = []
    for call in _declaring_calls(file):
        words = call.args[:1] if called_name(call).startswith("DEFINE") else call.args
        flags = [str(each.value) for each in words if isinstance(each, ast.Constant)]
        stored = [getattr(each.value, "value", "") for each in call.keywords if each.arg == "dest"]
        if key in (stored or map(_key_of, flags)):
            owner = next(n for n in ancestors(call) if isinstance(n, (*FUNCTIONS, ast.Module)))
            found.append((CodeMoment(file, owner, call, names), call, flags))
    return found


def from_outside(scope: CodeMoment, goal: Goal) -> Flow:
    """The option or key, for a value that came in through a library that reads both."""
    return (typed(scope, goal) or in_file(goal) or LOST) if scope.is_users else LOST
