"""Which cause rule goes first, and what becomes of one that needs an unmeasured fact."""

import dataclasses
import random

import pytest

from cudatriage.diagnosis import signature_files
from cudatriage.diagnosis.causes.cause_facts import CauseFacts, NotMeasured
from cudatriage.diagnosis.causes.engine import CauseEngine, check_rule, example_engine
from cudatriage.diagnosis.causes.expressions import evaluate
from cudatriage.diagnosis.causes.terms import Terms

DATABASE = signature_files.load()
RULE = """
[[cause]]
name = "{name}"
id = "bad-data"
families = ["class-target"]
when = "{when}"
summary = "{name}"
fix = "Do as {name} says."
match = {{ value = 99 }}
near_miss = {{ value = 9 }}
"""


def rule_text(name, when="value == 99", more=""):
    return RULE.format(name=name, when=when) + more


def load(folder, *rules, version=2):
    (folder / "team.toml").write_text(f"format = {version}\n" + "\n".join(rules))
    return signature_files.load([folder])


def lead(database, **facts):
    given = CauseFacts(**{"family": "class-target", "value": 99, "limit": 5, **facts})
    return CauseEngine(database, "run", given).ranked()[0].cause


def shuffled_copy(folder, seed):
    """The built-in files under other names, each with its rules in another order."""
    chance = random.Random(seed)
    for path in signature_files.BUILT_IN.glob("*/*.toml"):
        head, *rules = (path.read_text(encoding="utf-8") + "\n").split("[[cause]]\n")
        chance.shuffle(rules)
        text = "[[cause]]\n".join([head, *rules])
        (folder / f"{chance.random()}.toml").write_text(text, encoding="utf-8")
    return signature_files.load([folder])


def test_no_result_depends_on_the_order_of_rules_or_the_names_of_files(tmp_path):
    shuffled, chance = shuffled_copy(tmp_path, seed=1), random.Random(2)
    assert [rule.name for rule in shuffled.rules] != [rule.name for rule in DATABASE.rules]
    for rule in DATABASE.rules:
        # Mixed with another's example, a rule's own also brings together rules with no precedence.
        rival = chance.choice(
            [each for each in DATABASE.rules if rule.families[0] in each.families]
        )
        code = f"{rule.match.get('code', '')} {rival.match.get('code', '')}"
        for example in (rule.match, rival.match | rule.match | {"code": code}):
            engines = (example_engine(rule, example, each) for each in (DATABASE, shuffled))
            usual, other = ([ranked.cause for ranked in engine.ranked()] for engine in engines)
            assert usual == other, rule.name


def test_a_rule_goes_before_all_that_it_overrides_through_others(tmp_path):
    database = load(
        tmp_path,
        rule_text("a"),
        rule_text("m", "value == 7", 'overrides = ["a"]'),
        rule_text("z", more='overrides = ["m"]'),
    )
    assert lead(database).summary == "z"


def test_check_reports_two_rules_that_fit_one_example_with_no_precedence(tmp_path):
    database = load(tmp_path, rule_text("a"), rule_text("b"))
    assert list(check_rule(database.rules[0], database)) == [
        "b also fits the match of a; say which overrides the other"
    ]


@pytest.mark.parametrize(
    ("facts", "fix"),
    [
        ({"arrived": True}, "Do as special says."),
        ({"arrived": False}, "Do as general says."),
        (
            {"unmeasured": ("arrived",)},
            "Do as general says. This is not certain, as the run did not measure whether the data "
            "holds the value.",
        ),
    ],
)
def test_an_undecided_rule_makes_what_it_would_override_uncertain(tmp_path, facts, fix):
    special = rule_text("special", "arrived", 'overrides = ["general"]')
    assert lead(load(tmp_path, rule_text("general"), special), **facts).fix == fix


@pytest.mark.parametrize(
    "expression",
    [
        "origin_op",
        "not origin_op",
        "origin_op is undefined",
        "origin_op != 'sub'",
        "origin_op not in ('add', 'sub')",
        "origin_op.startswith('up')",
        "not is_computed",
    ],
)
def test_nothing_is_concluded_from_an_unmeasured_fact(expression):
    with pytest.raises(NotMeasured, match="origin_op"):
        evaluate(expression, Terms(value=3, unmeasured=("origin_op",)))


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("value < 0 and origin_op", False),
        ("value > 0 or origin_op", True),
        ("known.origin_op is undefined", True),
        ("not module", True),
    ],
)
def test_a_condition_that_never_reaches_the_unmeasured_fact_is_decided(expression, result):
    assert evaluate(expression, Terms(value=3, unmeasured=("origin_op",))) is result


def test_rules_of_format_1_are_still_tried_in_the_order_written(tmp_path):
    database = load(tmp_path, rule_text("z"), rule_text("a"), version=1)
    assert lead(database).summary == "z"
    assert lead(dataclasses.replace(database, rules=database.rules[::-1])).summary == "z"


def test_in_format_1_an_unmeasured_fact_is_still_absent(tmp_path):
    database = load(tmp_path, rule_text("old", "not origin_op"), version=1)
    assert lead(database, unmeasured=("origin_op",)).fix == "Do as old says."


def test_a_rule_of_format_1_that_reads_a_retired_fact_loads_and_is_undecided(tmp_path):
    fix = lead(load(tmp_path, rule_text("old", "not seen_zero"), version=1), arrived=True).fix
    assert fix.startswith("Inspect it") and fix.endswith("did not measure `seen_zero`.")


def test_a_clue_of_format_1_still_quotes_its_fact(tmp_path):
    clue = '[[clue]]\nid = "soon"\nsays = "It {{ failed }} soon"\nfact = "first-steps"'
    database = load(tmp_path, rule_text("old", more='clues = ["soon"]'), clue, version=1)
    assert lead(database, first_steps="step 1").evidence == ("It {{ failed }} soon: `step 1`",)
