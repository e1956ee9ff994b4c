"""Checks Python scripts and notebooks, as syntax trees.

`parsing`, `symbols` and `values` work out what each name and argument may stand for. `project` applies the
rules in `deserialization`, `execution`, `downloads` and `training` to every `Call`.
"""
