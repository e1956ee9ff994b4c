"""Secure aggregation's arithmetic: fixed-point rows, pairwise masks, groups, their record and evidence.

Nothing here imports torch or gRPC, or knows of certificates.
"""
