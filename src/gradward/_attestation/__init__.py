"""Proof of what a worker runs."""
