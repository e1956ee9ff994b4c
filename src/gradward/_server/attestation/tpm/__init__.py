"""Attestation by a TPM 2.0: the worker drives tpm2-tools, and the server needs no TPM."""
