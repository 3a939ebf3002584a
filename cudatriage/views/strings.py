"""Making the text of a report safe and short. Any of it can come from a stranger's log."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_COLOUR = re.compile(r"\x1b\[[0-9;:]*+[mK]")
# These hold one of our own fixed words, which the views look up.
_KEYWORD_FIELDS = frozenset({"family", "role", "id", "state", "source", "change", "added_by"})


def printable(text: str) -> str:
    """Drops colour codes, and spells out every other control character but newline and tab."""
    if text.isprintable():
        return text
    plain = _COLOUR.sub("", text).replace("\r\n", "\n")
    return plain.translate({ord(c): _visible(c) for c in set(plain) if not c.isprintable()})


def _visible(character: str) -> str:
    if character in "\n\t":
        return character
    return " " if character in "\xa0\u202f\u3000" else ascii(character)[1:-1]


def clip(text: str, length: int) -> str:
    """Keeps both ends of a long text, and says how much is missing between them."""
    if len(text) <= length:
        return text
    tail = length // 4
    return f"{text[: length - tail]} [{len(text) - length:,} characters cut] {text[-tail:]}"


def one_line(text: str) -> str:
    return " ".join(line.strip() for line in text.strip().splitlines()).replace("\t", " ")


def map_text(value: T, change: Callable[[str], str]) -> T:
    """A copy of a report, or of a part of one, with `change` applied to each of its strings."""
    changed: T = _map(value, change)
    return changed


def _map(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): change(item) for key, item in value.items()}
    if isinstance(value, tuple):
        if value and isinstance(value[0], int | float):
            return value
        changed = {key: _map(item, change) for key, item in {id(i): i for i in value}.items()}
        return tuple(changed[id(item)] for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {
            name: _map(part, change)
            for name, part in vars(value).items()
            if part and not isinstance(part, int | float)
            if not (name in _KEYWORD_FIELDS and isinstance(part, str))
        }
        return dataclasses.replace(value, **parts) if parts else value
    return value
