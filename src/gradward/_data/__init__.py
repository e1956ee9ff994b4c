"""Defences against poisoned and corrupt training data.

`scanner` inspects a data set ahead of training: `readers` load it, and `screening` runs the statistical tests
for backdoors, duplicates, outliers and flipped labels. `provenance` signs and verifies manifests of files.
`intake` checks samples while a job loads them, and is the only part that needs torch.

The modules beside these packages are the formats that both the scan and the job must read in the same way.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
