"""Readers: each turns one way of storing data into a `Source`, a stream of samples with their labels."""
