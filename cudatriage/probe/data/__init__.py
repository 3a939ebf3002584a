"""Finds the data behind a bad element: its file, its row, and the line of data code that made it.

Whatever runs the job's own data code again does so through `fetcher.py`.
"""
