"""Where a guard's events can go while it runs. Give one, or a list, as `on_event`, the same on every rank."""

from gradward._evidence import Prometheus, Syslog, TensorBoard, Webhook

__all__ = ["Prometheus", "Syslog", "TensorBoard", "Webhook"]
