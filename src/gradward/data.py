"""Checks on training data: on the way in, and ahead of time."""
