"""Modes: the ways in which a job's gradients are measured, and its update is delivered."""
