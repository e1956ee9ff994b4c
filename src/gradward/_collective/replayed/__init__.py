"""Replay audits under DDP."""
