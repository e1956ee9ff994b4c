"""Hands events to callbacks, Prometheus, TensorBoard, webhooks and syslog, without ever waiting for them."""

from gradward._live.dispatcher import Dispatcher
from gradward._live.listeners import Listener, OnEvent, check_listeners
from gradward._live.receiver import Place

__all__ = ["Dispatcher", "Listener", "OnEvent", "Place", "check_listeners"]
