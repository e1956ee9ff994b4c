"""What a run leaves behind and tells others: the audit log, live monitoring and the HTML report.

`audit` writes and verifies the signed log. `live` sends events to callbacks, Prometheus, TensorBoard,
webhooks and syslog. `report` turns verified logs into one page. Nothing here imports torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
