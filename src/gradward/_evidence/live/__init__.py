"""Hands events to callbacks, Prometheus, TensorBoard, webhooks and syslog, without ever waiting for them."""

from gradward._evidence.live.dispatcher import Dispatcher
from gradward._evidence.live.listeners import Listener, OnEvent, check_listeners
from gradward._evidence.live.receiver import RankInfo

__all__ = ["Dispatcher", "Listener", "OnEvent", "RankInfo", "check_listeners"]
