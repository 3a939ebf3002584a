"""Counts and lists in words, the same in the diagnosis and in every view."""

from collections.abc import Iterable, Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def listed(items: Sequence[object], most: int) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Returns the first and last of each stretch of consecutive numbers, in order."""
    found: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if found and number == found[-1][1] + 1:
            found[-1] = found[-1][0], number
        else:
            found.append((number, number))
    return found


def ranges(numbers: Iterable[int], most: int = 8, through: str = "-") -> str:
    """Such as "0-3, 5, 6 and 40 more"."""
    every = runs(numbers)
    shown = ", ".join(
        str(low) if low == high else f"{low}{', ' if high == low + 1 else through}{high}"
        for low, high in every[:most]
    )
    left = sum(high - low + 1 for low, high in every[most:])
    return f"{shown} and {left:,} more" if left else shown
