"""Adapters: each hooks one framework up to the modes, and knows nothing of how a step is judged."""
