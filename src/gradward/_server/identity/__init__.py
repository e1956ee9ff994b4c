"""Mutual TLS identities: certificates, the CA that issues them, and the revocation check on each request.

Nothing here imports torch or grpc.
"""
