"""Secure aggregation's arithmetic: fixed-point rows, pairwise masks, groups, and the evidence from them.

Nothing here imports torch or gRPC, or knows of certificates.
"""
