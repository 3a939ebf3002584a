"""Hooks on ops, loaders, steps and file reads. They publish events, and decide nothing."""
