"""Computes a worker's gradient again, for DDP and for the server."""
