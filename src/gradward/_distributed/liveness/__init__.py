"""Failure detection: turns a failed or stalled collective into the name of the rank that caused it."""
