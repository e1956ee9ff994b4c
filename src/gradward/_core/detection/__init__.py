"""Weighs each worker's rows against the others' and against its own past."""
