"""What a run leaves behind and tells others: the audit log, live monitoring and the HTML report.

`audit` writes and verifies the signed log. `live` sends events to callbacks, Prometheus, TensorBoard,
webhooks and syslog. `report` turns verified logs into one page. Nothing here imports torch.
"""
