"""Keeps the ranks' copies of the model the same and clean: weights, buffers, snapshots and rollback."""
