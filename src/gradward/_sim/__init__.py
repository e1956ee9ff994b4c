"""Simulation: Byzantine attacks, and the two commands that try them on gradward's defences.

`arena` simulates a cluster in one process, and `demo` starts real processes. Both take their attacks from
`attacks` and their data from `datasets`. No training job of a user's depends on this area.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
