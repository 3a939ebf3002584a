"""Turns a typed change into the smallest edit of the job's files or of its command."""
