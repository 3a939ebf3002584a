"""Checks Triton kernels, by running them in Triton's own interpreter with bounds checks.

Nothing here is imported until the job has imported Triton. `launches.py` is the way in.
"""
