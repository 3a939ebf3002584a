"""The basic checks, for a job whose Python or torch is too old for the whole probe.

It wraps a few of torch's Python functions, as an old torch lets nobody into its dispatcher. It
shares `protocol/`, `files/` and most of `startup/`, so those keep to Python 3.7, as it does.
"""
