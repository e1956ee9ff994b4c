"""Training with a trusted parameter server and workers that may be hostile, and the Flower strategy.

`runtime.server` builds a server from `config`, and drives the state machine in `coordination`, which updates
the model through `training`. `worker` is the other end, and `protocol` is what both know.
`secure_aggregation` adds masks, `identity` certificates, and `attestation` proof of a worker's code.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
