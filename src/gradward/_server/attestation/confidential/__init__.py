"""Attestation by confidential computing: AMD SEV-SNP, Intel TDX and SGX, and NVIDIA GPUs.

`sev_snp`, `intel` and `nvidia` each decide whether evidence is genuine, from `collateral` and without a
network, and return its `Claims`. `rules` holds those against a job's policy, and `verifier` against the
challenge. `attester` is the worker's side, which reads `devices`.
"""
