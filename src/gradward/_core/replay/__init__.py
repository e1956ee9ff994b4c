"""Replay audits: computes a worker's gradient again from its batch, and compares that with what it sent.

A mismatch proves a fault or silent data corruption, however small. DDP and the server both use this.
"""
