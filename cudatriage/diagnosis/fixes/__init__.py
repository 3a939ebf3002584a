"""Reads a cause from what was measured, and chooses a change that would not spoil training."""
