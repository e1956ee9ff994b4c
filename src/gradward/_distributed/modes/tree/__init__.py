"""Hierarchical aggregation: gradients are aggregated group by group, up a tree.

The two aggregators do no I/O, so the arena runs the same decisions as a job.
"""
