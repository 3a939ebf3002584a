"""Chooses a recipe from a loader's recordings, keeping only the checks that it reproduces.

A recipe made from one batch is run on each of the others, and must give the very tensor and limit
that the real step met. That catches a wrongly guessed size, and a value that came through Python
or NumPy and so looked like a constant.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..checks.requirement import Requirement
from .recipe import ALL_SIZES, LITERAL, MOST_SIZES, LearnedCheck, Recipe
from .step_recorder import Recording


@dataclass
class Learned:
    recipe: Recipe  # with each distinct check once
    left_out: list[LearnedCheck]  # the checks on the batch's data that it cannot replay
    signatures: set[tuple[Any, ...]]  # of every check that the recordings met
    whole: Recipe  # with every check that it can replay

    def explains(self, recording: Recording) -> bool:
        """Whether a later step gave each of these checks just what the recipe makes."""
        real = {check.key: check for check in recording.checks}
        return recording.failed or all(
            need is not None and _alike(need, real[check.key].need)
            for check, need in zip(self.whole.checks, self.whole.run(recording.fields))
            if check.need.low is not None and check.key in real
            if real[check.key].signature == check.signature
        )


def learn(recordings: list[Recording]) -> Learned:
    handles_nan = any(recording.handles_nan for recording in recordings)
    _fix_class_counts([check for recording in recordings for check in recording.checks])
    candidates = []
    for level in (MOST_SIZES, ALL_SIZES, LITERAL):
        for recording in recordings:
            checks = [c for c in recording.checks if c.node and not (c.is_soft and handles_nan)]
            candidates.append((_reproduced(Recipe(checks, level), recordings), level))
    checks, level = max(candidates, key=lambda each: len(each[0]), default=([], LITERAL))
    covered = {check.key[:-1] for check in checks}
    left_out = {
        check.key[:-1]: check
        for recording in recordings
        for check in recording.checks
        if check.key[:-1] not in covered and not check.is_soft and check.fields
    }
    # Every layer of a model may check the same tensor against the same limit.
    distinct = {
        (check.node, *check.needs, check.need.low, check.need.high, check.need.ignored): check
        for check in reversed(checks)
    }
    signatures = {check.signature for recording in recordings for check in recording.checks}
    recipe = Recipe(list(distinct.values())[::-1], level)
    return Learned(recipe, list(left_out.values()), signatures, Recipe(checks, level))


def _fix_class_counts(checks: list[LearnedCheck]) -> None:
    """A number of classes that merely equals a size of the batch is not to follow that size."""
    limits: dict[Any, set[int | None]] = {}
    for check in checks:
        limits.setdefault(check.key, set()).add(check.need.limit)
    for check in checks:
        counts_classes = check.need.family == "class-target" or check.op == "one_hot"
        if check.limit and check.limit.dims and counts_classes and len(limits[check.key]) == 1:
            check.limit = None


def _reproduced(recipe: Recipe, recordings: list[Recording]) -> list[LearnedCheck]:
    agreeing = dict.fromkeys(recipe.checks, 0)
    for recording in recordings:
        real = {check.key: check.need for check in recording.checks}
        for check, need in zip(recipe.checks, recipe.run(recording.fields)):
            if check in agreeing and check.key in real and not (need is None and recording.failed):
                if need is not None and _alike(need, real[check.key]):
                    agreeing[check] += 1
                else:
                    del agreeing[check]
    enough = max(1, min(2, sum(not recording.failed for recording in recordings)))
    return [check for check, count in agreeing.items() if count >= enough]


def _alike(replayed: Requirement, real: Requirement) -> bool:
    if (replayed.tensor.shape, replayed.limit) != (real.tensor.shape, real.limit):
        return False
    tolerance = 1e-2 if real.tensor.is_floating_point() else 0  # a GPU rounds differently
    close = replayed.tensor.double().isclose(real.tensor.double(), tolerance, tolerance, True)
    return bool(close.all()) and bool((replayed.bad == real.bad).all())
