"""Turns metric readings into series, and says whether and where they diverged."""

import itertools
import math
from typing import NamedTuple

from cudatriage.facts.log_facts import Reading
from cudatriage.probe.protocol.divergence import divergence_start
from cudatriage.probe.protocol.pinpoint import Series, as_number

MAX_POINTS = 200
_LAST_POINTS = 30


class Trend(NamedTuple):
    series: Series
    divergence: str | None  # in words, where the series ends badly
    overflow: str | None  # in words, where it was non-finite but recovered


def trends(metrics: dict[str, list[Reading]]) -> list[Trend]:
    ordered = sorted(metrics.items(), key=lambda item: (item[0] != "loss", "loss" not in item[0]))
    return [_trend(name, readings) for name, readings in ordered]


def _trend(name: str, readings: list[Reading]) -> Trend:
    steps = _steps(readings)
    axis = "step" if steps else "reading"
    xs = steps or range(len(readings))
    values = [reading.value for reading in readings]
    turn = divergence_start(name, values)
    odd = next((at for at, value in enumerate(values) if not math.isfinite(value)), None)
    # Several ranks, or a redrawn bar, give one step many readings: the last one stands.
    points = {xs[at]: as_number(values[at]) for at in _thin(readings, turn, odd)}
    series = Series(name, tuple(points.items()), axis, None if turn is None else xs[turn])
    if turn is not None:
        was = f"went from {values[turn - 1]:g} to" if turn else "was"
        return Trend(series, f"{name} {was} {values[turn]:g} at {axis} {xs[turn]}", None)
    overflow = None if odd is None else f"{name} was {values[odd]:g} at {axis} {xs[odd]}"
    return Trend(series, None, overflow)


def _steps(readings: list[Reading]) -> list[int] | None:
    """The job's own step numbers, if it gives them and they do not start again each epoch."""
    numbered = [reading.step for reading in readings if reading.step is not None]
    if len(numbered) < len(readings) * 0.8 or len(set(numbered)) < min(2, len(readings)):
        return None
    if any(later < earlier for earlier, later in itertools.pairwise(numbered)):
        return None
    steps = [numbered[0]]
    for reading in readings:
        steps.append(steps[-1] if reading.step is None else reading.step)
    return steps[1:]


def _thin(readings: list[Reading], *landmarks: int | None) -> list[int]:
    """Indices spread evenly through the log, with the landmarks and the last readings."""
    if len(readings) <= MAX_POINTS:
        return list(range(len(readings)))
    span = readings[-1].position - readings[0].position + 1
    slots = MAX_POINTS - _LAST_POINTS - 2 * len(landmarks) - 2
    even = {reading.position * slots // span: at for at, reading in enumerate(readings)}
    marked = (at - back for at in landmarks if at for back in (0, 1))
    return sorted({0, *even.values(), *marked, *range(len(readings) - _LAST_POINTS, len(readings))})
