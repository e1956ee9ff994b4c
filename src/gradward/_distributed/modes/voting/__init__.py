"""Redundancy under DDP: groups of ranks compute the same batch, and vote."""
