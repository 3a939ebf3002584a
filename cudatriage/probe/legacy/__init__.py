"""The old-torch checks, for a job whose Python or torch is too old for the rest of the probe.

An old torch lets nobody into its dispatcher, so a few of its Python functions are wrapped. The
rules, the loader hook, the reading of the stack, the CPU fallback, `protocol/`, `files/` and most
of `startup/` are shared, so they keep to Python 3.7. pyproject.toml lists those files.
"""
