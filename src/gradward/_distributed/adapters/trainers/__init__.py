"""Adapters for Lightning, Transformers and Accelerate, which wrap the model themselves."""
