"""Datasets and a sampler that protect a running job from corrupt, altered and targeted samples."""
