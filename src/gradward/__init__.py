"""Byzantine-robust training: keeps a PyTorch job learning when some workers send bad gradients.

Here and in each area, `__init__.pyi` lists the names, and each is imported on first use. torch takes seconds
to import, and `gradward --help` can do without it.
"""

import lazy_loader

from gradward._base.version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
