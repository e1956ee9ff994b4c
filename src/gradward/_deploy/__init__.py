"""Secures the deployment of a job: what surrounds the training, as opposed to its gradients.

`checker` is `gradward check`, a static analysis of a job's code, launch scripts and containers. `wireguard`
writes the configuration of an encrypted tunnel between the job's hosts. Neither changes a running job.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
