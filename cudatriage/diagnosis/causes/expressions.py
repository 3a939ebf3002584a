"""Evaluates a rule's `when` and fills in its texts. Both are Jinja, run in its sandbox."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.meta
import jinja2.nodes
import jinja2.sandbox

from cudatriage.probe.protocol.pinpoint import format_number

Names = Mapping[str, Any]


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


class _CannotTell(Exception):
    pass


class _Unmeasured:
    """A fact that may have any value, or none. All that is made from it is unmeasured too.

    Asked whether it is true, it gives the next of the `answers` that `decide` is trying out.
    """

    unsafe_callable = alters_data = False  # which Jinja's sandbox asks of whatever it calls

    def __init__(self, answers: list[bool] | None = None) -> None:
        self._answers, self._asked = [] if answers is None else answers, 0

    def __bool__(self) -> bool:
        if self._asked == len(self._answers):
            self._answers.append(True)
        self._asked += 1
        return self._answers[self._asked - 1]

    def _same(self, *other: object, **options: object) -> Any:
        return self

    def _give_up(self, *other: object) -> NoReturn:
        raise _CannotTell

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "jinja_")):
            raise AttributeError(name)
        return self

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = __call__ = _same
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __getitem__ = _same
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _same
    __hash__ = __str__ = __iter__ = __len__ = __int__ = __float__ = __index__ = __abs__ = _give_up


UNMEASURED = _Unmeasured()


def _of_measured(test: Any) -> Any:
    """Whether an unmeasured fact `is defined`, or `is number`, is itself unmeasured."""

    @functools.wraps(test)
    def apply(*given: Any) -> Any:
        unmeasured = [each for each in given if isinstance(each, _Unmeasured)]
        return unmeasured[0] if unmeasured else test(*given)

    return apply


def _printed(value: Any) -> Any:
    return format_number(value) if isinstance(value, float) or value == "nan" else value


_JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(undefined=_Absent, finalize=_printed)
_JINJA.tests = {name: _of_measured(test) for name, test in _JINJA.tests.items()}
_expression = functools.cache(_JINJA.compile_expression)
_template = functools.cache(_JINJA.from_string)


def evaluate(expression: str, names: Names) -> Any:
    """None where the result is absent."""
    return _expression(expression)(names)


def decide(expression: str, names: Names) -> Any:
    """Evaluate with names that may be UNMEASURED. So is the result, unless they make no difference.

    Each test of such a name is tried both ways. So `arrived and value < 0` is false for a value of
    3, whatever `arrived` is. For -1 it is UNMEASURED, and so is `not arrived`.
    """
    answers: list[bool] = []
    results = []
    while True:
        trying = _Unmeasured(answers)
        given = {name: trying if value is UNMEASURED else value for name, value in names.items()}
        try:
            results.append(evaluate(expression, given))
        except (_CannotTell, jinja2.UndefinedError) as error:
            if not answers and not isinstance(error, _CannotTell):
                raise
            return UNMEASURED
        if results[-1] is trying or (results[-1] != results[0] and (results[-1] or results[0])):
            return UNMEASURED
        while answers and not answers[-1]:
            answers.pop()
        if not answers:
            return results[0]
        answers[-1] = False


def holds(expression: str, names: Names) -> bool:
    """Whether it is true, whatever the unmeasured facts are."""
    return decide(f"true if ({expression}) else false", names) is True


def fill(text: str, names: Names) -> str | None:
    """None where the text would print a fact that is not known."""
    try:
        return _template(text).render(names)
    except jinja2.UndefinedError:
        return None


def names_in(text: str) -> set[str]:
    """Raises ValueError where the text is not valid Jinja."""
    try:
        tree = _JINJA.parse(text)
        reads = tree.find_all(jinja2.nodes.Getattr)
        as_known = {each.attr for each in reads if getattr(each.node, "name", None) == "known"}
        return jinja2.meta.find_undeclared_variables(tree) | as_known
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(error.message) from None
