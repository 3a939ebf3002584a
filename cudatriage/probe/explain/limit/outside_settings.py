"""Finds a setting outside the job's code: on its command line, or in a config file that it read."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...context.stack import tree_of
from ...history.constructions import constructions
from ...protocol.debug_log import tolerated
from ...protocol.pinpoint import LimitSetting
from .scopes import span_of

Keys = tuple[Any, ...]
LARGEST_FILE = 1 << 18  # anything larger is data, such as a tokenizer's vocabulary
_TOML_TABLE = re.compile(r"\s*\[+([^\]=]+)\]+\s*(?:#.*)?$")
_TOML_NUMBER = re.compile(r"\s*([\w.\"'-]+)\s*=\s*(\d[\d_]*)\s*(?:#.*)?$")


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
