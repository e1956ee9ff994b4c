"""Secure aggregation: workers mask their gradients within groups, and the server sees only each group's sum.

A worker runs `masker`. The server runs `handler`, `collector` and `guard`. The other modules serve those.
"""
