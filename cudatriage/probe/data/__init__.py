"""Runs the job's data code again, without the job being any the worse for it."""
