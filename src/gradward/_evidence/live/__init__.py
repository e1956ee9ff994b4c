"""Hands events to callbacks, Prometheus, TensorBoard, webhooks and syslog, without ever waiting for them."""
