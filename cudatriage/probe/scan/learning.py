"""Chooses a recipe from a loader's recordings, keeping only the checks that it reproduces.

A recipe made from one batch is run on each of the others, and must give the very tensor and limit
that the real step met. That catches a wrongly guessed size, and a value that came through Python
or NumPy and so looked like a constant.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

from ..checks.requirement import Requirement
from .recipe import ALL_SIZES, LITERAL, MOST_SIZES, Recipe
from .recordings import MetCheck, Recording

ROUNDING = 1e-2  # a GPU rounds differently


@dataclass
class Learned:
    checks: list[MetCheck]  # the distinct ones that it can replay
    every_check: list[MetCheck]  # those with their repeats
    level: int  # which sizes follow the batch
    left_out: list[MetCheck]  # the checks on the batch's data that it cannot replay
    signatures: set[tuple[Any, ...]]  # of every check that the recordings met

    @property
    def recipe(self) -> Recipe:
        return _recipe(self.checks, self.level)

    def explains(self, recording: Recording) -> bool:
        """Whether a later step gave each of these checks just what the recipe makes."""
        real = {check.key: check for check in recording.checks}
        replayed = _recipe(self.every_check, self.level).run(recording.copies)
        return recording.failed or all(
            need is not None and _alike(need, real[check.key].need)
            for check, need in zip(self.every_check, replayed)
            if check.need.low is not None and check.key in real
            if real[check.key].signature == check.signature
        )

    def missed_by(self, recording: Recording) -> set[Any]:
        """The places of the checks that a step did not get to, although its batch was good."""
        missed = {check.key[:-1] for check in self.checks} - recording.reached
        if not missed or recording.failed:
            return set()
        is_bad = any(need and need.bad.any() for need in self.recipe.run(recording.copies))
        return set() if is_bad else missed


def learn(recordings: list[Recording]) -> Learned:
    handles_nan = any(recording.handles_nan for recording in recordings)
    met = [check for recording in recordings for check in recording.checks]
    _fix_class_counts(met)
    offered = [
        [check for check in each.checks if check.argument and not (check.is_soft and handles_nan)]
        for each in recordings
    ]
    candidates = []
    for level, checks in itertools.product((MOST_SIZES, ALL_SIZES, LITERAL), offered):
        candidates.append((_reproduced(checks, level, recordings), level))
        if len(candidates[-1][0]) == max(map(len, offered)):  # none can do better
            break
    checks, level = max(candidates, key=lambda each: len(each[0]), default=([], LITERAL))
    covered = {key for check in checks for key in (check.key, check.key[:-1])}
    left_out = {
        check.key[:-1]: check
        for check in met
        if check.fields and not check.is_soft
        # A loop may give the same op another part of a field at each step, by chance.
        if (check.key if check.carried and check.need.limit else check.key[:-1]) not in covered
    }
    # Every layer of a model may check the same tensor against the same limit.
    distinct = {
        (each.value, each.needs, each.supply, need.low, need.high, need.ignored): check
        for check in reversed(checks)
        if (each := check.argument) and (need := check.need)
    }
    signatures = {check.signature for check in met}
    once = list(distinct.values())[::-1]
    return Learned(once, checks, level, list(left_out.values()), signatures)


def _recipe(checks: list[MetCheck], level: int) -> Recipe:
    return Recipe([check.argument for check in checks if check.argument], level)


def _fix_class_counts(checks: list[MetCheck]) -> None:
    """Keep a number of classes from following a size of the batch that it merely equals."""
    limits: dict[Any, set[int | None]] = {}
    for check in checks:
        limits.setdefault(check.key, set()).add(check.need.limit)
    for check in checks:
        counts_classes = check.need.family == "class-target" or check.op == "one_hot"
        follows_a_size = check.argument and check.argument.limit and check.argument.limit.dims
        if check.argument and follows_a_size and counts_classes and len(limits[check.key]) == 1:
            check.argument = dataclasses.replace(check.argument, limit=None)


def _reproduced(checks: list[MetCheck], level: int, recordings: list[Recording]) -> list[MetCheck]:
    """The checks whose replay gave what the real step met, in every recording that has them."""
    recipe, agreeing = _recipe(checks, level), dict.fromkeys(checks, 0)
    for recording in recordings:
        real = {check.key: check for check in recording.checks}
        for check, need in zip(checks, recipe.run(recording.copies)):
            if check in agreeing and check.key in real and not (need is None and recording.failed):
                met = real[check.key]
                if need and _alike(need, met.need) and _factors(check) == _factors(met):
                    agreeing[check] += 1
                else:
                    del agreeing[check]
    enough = max(1, min(2, sum(not recording.failed for recording in recordings)))
    # The last pieces of a loop are only in the longest batch, and the earlier ones vouch for them.
    places = {check.key[:-1] for check, count in agreeing.items() if count >= enough}
    is_vouched_for = {
        each: each.key[:-1] in places and each.need.low is not None for each in checks
    }
    return [each for each, count in agreeing.items() if count >= enough or is_vouched_for[each]]


def _factors(check: MetCheck) -> set[float]:
    """The floats behind a range check. A schedule may change one by less than `ROUNDING` a step."""
    steps = check.argument.steps if check.argument and check.need.low is not None else ()
    given = (value for step in steps for value in step.arguments.values())
    return {value for value in given if type(value) is float and math.isfinite(value)}


def _alike(replayed: Requirement, real: Requirement) -> bool:
    if (replayed.tensor.shape, replayed.limit) != (real.tensor.shape, real.limit):
        return False
    if real.total is not None and replayed.high != real.high:
        return False
    if replayed.tensor.dtype is real.tensor.dtype and replayed.tensor.equal(real.tensor):
        return True  # the same values break the same rule alike
    if not real.tensor.is_floating_point():
        return False
    close = replayed.tensor.float().isclose(real.tensor.float(), ROUNDING, ROUNDING, True)
    return bool(close.all()) and bool((replayed.bad == real.bad).all())
