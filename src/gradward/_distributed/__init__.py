"""`protect`: the guard inside a torch.distributed job, with no server and no trusted rank.

`set_up` makes a `JobGuard` of a guard, an adapter and a mode. One of `adapters` hooks into the framework, and
one of `modes` measures the gradients and delivers the update. `replicas` keeps the ranks' weights and buffers
equal, `liveness` finds a rank that is lost, and `topology` lays out trees, gossip graphs and voting groups.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
