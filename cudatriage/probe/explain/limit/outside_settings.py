"""Ends a limit's path outside the job's code: at a command-line option, or in a config file."""

from __future__ import annotations

import ast
import dataclasses
import functools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...context.stack import is_user_file, source_line, tree_of
from ...data.syntax import called_name
from ...history.constructions import constructions
from ...libraries.adapters import LENGTH_SETTINGS
from ...protocol.code_owner import is_installed
from ...protocol.debug_log import tolerated
from ...protocol.pinpoint import Frame, LimitSetting
from .flows import LOST, Flow, Follower, Goal, SizeOf
from .scopes import FUNCTIONS, CodeMoment, ancestors, linked_tree, span_of

_DECLARATIONS = ("add_argument", "add_option", "option", "DEFINE_integer")
Keys = tuple[Any, ...]
LARGEST_FILE = 1 << 18  # anything larger is data, such as a tokenizer's vocabulary
_TOML_TABLE = re.compile(r"\s*\[+([^\]=]+)\]+\s*(?:#.*)?$")
_TOML_NUMBER = re.compile(r"\s*([\w.\"'-]+)\s*=\s*(\d[\d_]*)\s*(?:#.*)?$")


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


class ConfigEntry(NamedTuple):
    """A whole number in a config file, or a list with its length."""

    keys: Keys
    value: int
    line: int
    span: tuple[int, int] | None
    is_list: bool = False


def typed_option(keys: Keys, value: int | None = None) -> LimitSetting | None:
    """The last option that names these keys, as `--num-classes 5` or `model.classes=5` do."""
    found, words = None, sys.argv[1:]
    for word, following in zip(words, [*words[1:], ""]):
        option, equals, given = word.partition("=")
        given = given if equals else following
        parts = tuple(option.lstrip("+-").replace("-", "_").split("."))
        if given.isdecimal() and _ends_alike(parts, keys):
            found = LimitSetting("option", int(given), option, typed=True)
    return found if found and value in (None, found.value) else None


def config_key(keys: Keys, value: int, is_list: bool) -> LimitSetting | None:
    """The one key, in the config files that the job read, that has this path and this value.

    A file may be mounted under a key, and a part of it may be passed on alone, so one path need
    only end with the other. Where that leaves two, neither is named.
    """
    imported = {
        getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]
    }
    found = [
        (file, entry)
        for file in list(constructions.config_files)
        if file not in imported and os.path.isfile(file) and os.path.getsize(file) < LARGEST_FILE
        if keys and any(str(keys[-1]) in line for line in linecache.getlines(file))
        for entry in _entries(file)
        if (entry.value, entry.is_list) == (value, is_list) and _ends_alike(entry.keys, keys)
    ]
    found = [each for each in found if each[1].keys == keys] or found
    if len(found) != 1:
        return None
    file, entry = found[0]
    name = ".".join(map(str, entry.keys))
    return LimitSetting("key", value, name, file, entry.line, entry.span, entry.is_list)


def _ends_alike(left: Keys, right: Keys) -> bool:
    pairs = list(zip(reversed(left), reversed(right)))
    return bool(pairs) and all(a == b or ... in (a, b) for a, b in pairs) and ... not in pairs[0]


@functools.lru_cache(maxsize=256)
def _entries(file: str) -> list[ConfigEntry]:
    with tolerated("read a config file"):
        text = "".join(linecache.getlines(file))
        if file.endswith(".toml"):
            return list(_toml_entries(text))
        if not file.endswith((".yaml", ".yml")):  # JSON reads as Python too
            return list(_python_entries(file, ast.parse(text), ()))
        if "yaml" in sys.modules:
            return list(_yaml_entries(sys.modules["yaml"].compose(text), ()))
    return []


def _yaml_entries(node: Any, keys: Keys) -> Iterator[ConfigEntry]:
    if node is None or len(keys) > 12:  # an empty file, or an alias to itself
        return
    start, end = node.start_mark, node.end_mark
    if node.id == "scalar":
        if node.tag.endswith(":int") and node.value.isdecimal():
            span = end.column - len(node.value), end.column
            yield ConfigEntry(keys, int(node.value), start.line + 1, span)
        return
    yield ConfigEntry(keys, len(node.value), start.line + 1, None, True)
    for key, child in node.value if node.id == "mapping" else enumerate(node.value):
        name = getattr(key, "value", key)
        yield from _yaml_entries(child, keys if name == "<<" else (*keys, name))


def _python_entries(file: str, node: Any, keys: Keys) -> Iterator[ConfigEntry]:
    children: list[tuple[Any, Any]] = []
    if isinstance(node, ast.Constant) and type(node.value) is int:
        yield ConfigEntry(keys, node.value, node.lineno, span_of(file, node))
    elif isinstance(node, ast.Module):
        for statement in node.body:
            if isinstance(statement, ast.Expr):
                yield from _python_entries(file, statement.value, keys)
            elif isinstance(statement, ast.Assign):
                children.append((ast.unparse(statement.targets[0]), statement.value))
    elif isinstance(node, ast.Name) and file.endswith(".py"):  # a name from the top of the file
        tops = (each for each in _entries_at_top(file) if each.keys == (node.id,))
        yield from (each._replace(keys=keys) for each in tops)
    elif isinstance(node, ast.Call):
        children = [(keyword.arg, keyword.value) for keyword in node.keywords]
    elif isinstance(node, (ast.Dict, ast.List, ast.Tuple)):
        if isinstance(node, ast.Dict):
            children = [(getattr(k, "value", None), v) for k, v in zip(node.keys, node.values)]
        else:
            children = list(enumerate(node.elts))
        yield ConfigEntry(keys, len(children), node.lineno, None, True)
    for key, child in children:
        yield from _python_entries(file, child, (*keys, key))


def _entries_at_top(file: str) -> Iterator[ConfigEntry]:
    for statement in tree_of(file).body:
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant):
            yield from _python_entries(file, statement.value, (ast.unparse(statement.targets[0]),))


def _toml_entries(text: str) -> Iterator[ConfigEntry]:
    """No TOML reader tells where a key stands, so this reads `[table]` and `key = 5` lines."""
    table: list[str] = []
    for line, code in enumerate(text.splitlines(), 1):
        if header := _TOML_TABLE.match(code):
            table = header[1].split(".")
        elif number := _TOML_NUMBER.match(code):
            keys = tuple(key.strip("\"' ") for key in (*table, *number[1].split(".")))
            yield ConfigEntry(keys, int(number[2]), line, number.span(2))
