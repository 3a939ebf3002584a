"""The code that runs inside the job's processes.

It may be loaded by path, as `_cudatriage_probe`, into an environment that has none of our
dependencies. So it keeps to Python 3.9, torch 2.1, the standard library and relative imports.
Older jobs get the basic checks in `legacy/`.
"""
