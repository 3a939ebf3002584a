"""Evaluates a rule's `when` and fills in its texts. Both are Jinja, run in its sandbox."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta
import jinja2.sandbox

from cudatriage.report import format_number

Names = Mapping[str, Any]


class _Unknown(jinja2.StrictUndefined):
    """A fact that is not known: no test of it holds, and it cannot be printed."""

    def _no(self, *other: object) -> bool:
        return False

    def _still_unknown(self, other: object) -> _Unknown:
        return self

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return True

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _no  # type: ignore[assignment]
    __hash__ = object.__hash__  # type: ignore[assignment]
    __add__ = __radd__ = __sub__ = __rsub__ = _still_unknown  # type: ignore[assignment]


def _printed(value: Any) -> Any:
    return format_number(value) if isinstance(value, float) or value == "nan" else value


_JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(undefined=_Unknown, finalize=_printed)
_expression = functools.cache(_JINJA.compile_expression)
_template = functools.cache(_JINJA.from_string)


def evaluate(expression: str, names: Names) -> Any:
    """None where the result is unknown."""
    return _expression(expression)(names)


def fill(text: str, names: Names) -> str | None:
    """None where the text would print a fact that is not known."""
    try:
        return _template(text).render(names)
    except jinja2.UndefinedError:
        return None


def names_in(text: str) -> set[str]:
    """Raises ValueError where the text is not valid Jinja."""
    try:
        return jinja2.meta.find_undeclared_variables(_JINJA.parse(text))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(error.message) from None
