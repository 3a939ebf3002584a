"""Turns a violation into a finding: the element, its sample, its origin and the capsule."""
