"""Hands events to callbacks, Prometheus, TensorBoard, webhooks and syslog, without ever waiting for them."""

from gradward._evidence.live.dispatcher import Dispatcher
from gradward._evidence.live.listeners import Listener, OnEvent, check_listeners
from gradward._evidence.live.receiver import Place

__all__ = ["Dispatcher", "Listener", "OnEvent", "Place", "check_listeners"]
