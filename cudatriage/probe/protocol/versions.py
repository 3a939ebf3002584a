"""The oldest Python and torch that each probe works with."""

WHOLE_PROBE_PYTHON, WHOLE_PROBE_TORCH = (3, 9), (2, 1)
OLDEST_PYTHON, OLDEST_CHECKED_TORCH = (3, 7), (1, 7)
