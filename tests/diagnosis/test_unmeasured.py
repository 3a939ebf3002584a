"""A fact that was not measured never counts as false, in any rule."""

import dataclasses
import re

import msgspec
import pytest

from cudatriage.diagnosis import signature_files
from cudatriage.diagnosis.causes.cause_facts import CauseFacts
from cudatriage.diagnosis.causes.engine import CauseEngine
from cudatriage.diagnosis.causes.expressions import UNMEASURED, decide, holds, names_in

DATABASE = signature_files.load()
RULES = [rule for rule in DATABASE.rules if rule.when and "run" in rule.sources]
DEFAULTS = {field.name: field.default for field in dataclasses.fields(CauseFacts)}
EXAMPLES = [each for rule in RULES for each in (rule.match, rule.near_miss)]


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("not gone", UNMEASURED),
        ("gone is undefined", UNMEASURED),
        ("gone != 3", UNMEASURED),
        ("gone not in (1, 2)", UNMEASURED),
        ("gone and value < 0", False),
        ("gone or value > 0", True),
        ("not absent", True),
    ],
)
def test_a_result_is_given_only_where_the_missing_fact_cannot_change_it(expression, result):
    found = decide(f"true if ({expression}) else false", {"gone": UNMEASURED, "value": 3})
    assert found is result


def facts_behind(expression):
    names = names_in("{{ " + expression + " }}")
    terms = (DATABASE.terms[name] for name in names if name in DATABASE.terms)
    return (names & DEFAULTS.keys()).union(*map(facts_behind, terms))


def asked_for_as_known(expression):
    """A rule says `known.x` where it is worded for a fact that may be missing."""
    names = names_in("{{ " + expression + " }}")
    terms = (DATABASE.terms[name] for name in names if name in DATABASE.terms)
    own = map(facts_behind, re.findall(r"known\.(\w+)", expression))
    return set().union(*own, *map(asked_for_as_known, terms))


def applies(rule, **changes):
    given = {"family": rule.families[0], **rule.match, **changes}
    given.pop("code", None)
    engine = CauseEngine(DATABASE, "run", msgspec.convert(given, CauseFacts))
    return holds(rule.when, engine._measured)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_without_a_fact_a_rule_applies_only_if_no_value_of_it_would_matter(rule):
    for fact in sorted(facts_behind(rule.when) - asked_for_as_known(rule.when) - {"family"}):
        others = rule.match.get("unmeasured", [])
        if applies(rule, **{fact: DEFAULTS[fact], "unmeasured": [*others, fact]}):
            values = {repr(e[fact]): e[fact] for e in EXAMPLES if fact in e}
            tried = [DEFAULTS[fact], *values.values()]
            assert [value for value in tried if not applies(rule, **{fact: value})] == [], fact
