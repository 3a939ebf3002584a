"""Evaluates a rule's `when` and fills in its texts. Both are Jinja, run in its sandbox."""

from __future__ import annotations

import functools
from typing import Any

import jinja2
import jinja2.meta
import jinja2.nodes
import jinja2.sandbox

from cudatriage.diagnosis.causes.cause_facts import NotMeasured
from cudatriage.probe.protocol.pinpoint import format_number


class _Absent(jinja2.StrictUndefined):
    """A fact that has no value: no test of it holds, and it cannot be printed."""

    def _no(self, *other: object) -> bool:
        return False

    def _still_absent(self, other: object) -> _Absent:
        return self

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return True

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _no  # type: ignore[assignment]
    __hash__ = object.__hash__  # type: ignore[assignment]
    __add__ = __radd__ = __sub__ = __rsub__ = _still_absent  # type: ignore[assignment]


class _Unmeasured(jinja2.StrictUndefined):
    """Stands for a name whose reading raised `NotMeasured`, and raises that again on any use.

    Jinja wants every name's value before it starts, but `is_label and arrived` must come out false
    for an index that is no label, whether or not `arrived` was measured.
    """

    def __init__(self, error: NotMeasured) -> None:
        super().__init__(hint=error.fact, exc=NotMeasured)  # type: ignore[arg-type]


def _refusing_unmeasured(test: Any) -> Any:
    """Wraps a test such as `is defined`, which would otherwise answer without using the value."""

    @functools.wraps(test)
    def apply(*given: Any) -> Any:
        for each in given:
            if isinstance(each, _Unmeasured):
                bool(each)
        return test(*given)

    return apply


def _printed(value: Any) -> Any:
    return format_number(value) if isinstance(value, float) or value == "nan" else value


_JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(undefined=_Absent, finalize=_printed)
_JINJA.tests = {name: _refusing_unmeasured(test) for name, test in _JINJA.tests.items()}
_expression = functools.cache(functools.partial(_JINJA.compile_expression, undefined_to_none=False))
_template = functools.cache(_JINJA.from_string)


def evaluate(expression: str, terms: object, **functions: object) -> Any:
    """Returns the value, or None if it is absent. Raises `NotMeasured` if it cannot be told."""
    result = _expression(expression)(_values(f"{{{{ {expression} }}}}", terms) | functions)
    if isinstance(result, _Unmeasured):
        bool(result)
    return None if isinstance(result, _Absent) else result


def fill(text: str, terms: object, **functions: object) -> str | None:
    """Returns the filled text, or None where it would print a fact that has no value."""
    try:
        return _template(text).render(_values(text, terms) | functions)
    except jinja2.UndefinedError:
        return None


def _values(text: str, terms: object) -> dict[str, Any]:
    """Reads from `terms` the attributes that the text names. Those that are None are left out."""
    values: dict[str, Any] = {}
    for name in names_in(text):
        try:
            value = getattr(terms, name, None)
        except NotMeasured as error:
            value = _Unmeasured(error)
        if value is not None:
            values[name] = value
    if "known" in values:
        known = {name: getattr(values["known"], name, None) for name in names_in(text) - {"known"}}
        values["known"] = {name: value for name, value in known.items() if value is not None}
    return values


@functools.cache
def names_in(text: str) -> frozenset[str]:
    """Returns the names that a template reads. Raises ValueError where it is not valid Jinja."""
    try:
        tree = _JINJA.parse(text)
        reads = tree.find_all(jinja2.nodes.Getattr)
        as_known = {each.attr for each in reads if getattr(each.node, "name", None) == "known"}
        return frozenset(jinja2.meta.find_undeclared_variables(tree) | as_known)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(error.message) from None
