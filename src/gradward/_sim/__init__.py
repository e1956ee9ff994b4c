"""Simulation: Byzantine attacks, and the two commands that try them on gradward's defences.

`arena` simulates a cluster in one process, and `demo` starts real processes. Both take their attacks from
`attacks` and their data from `datasets`. No training job of a user's depends on this area.
"""
