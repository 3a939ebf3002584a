"""The geometry of the page's figures. templates/plots.html turns it into SVG."""

from cudatriage.probe.protocol.pinpoint import Number

# Any difference of two such values is still finite.
_LARGEST = 1e300


def plottable(value: Number) -> float | None:
    """None for NaN, infinity and what is too large to scale."""
    return None if isinstance(value, str) or not abs(value) < _LARGEST else float(value)


def share(value: float, low: float, high: float) -> float:
    """How far `value` lies from `low` to `high`, in percent."""
    return round((value - low) / (high - low) * 100, 2) if high > low else 50.0
