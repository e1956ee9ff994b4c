"""Opens the listeners that this rank should run, and gives each its events."""

import os
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable

from gradward._base.events import Event
from gradward._evidence.live.channel import Channel
from gradward._evidence.live.listeners import Listener, Prometheus, Syslog, TensorBoard, Webhook
from gradward._evidence.live.receiver import Callback, QueuedEvent, RankInfo, Receiver

# The share of a closing deadline that is kept for saying who did not meet it.
_FOR_REPORTS = 0.1

_OPEN: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class Dispatcher:
    """Hands each of a guard's events to the receivers that want it, without blocking.

    `on_trouble(kind, message)` is called on a thread of its own, so it may take locks and call `send`.
    """

    def __init__(
        self, listeners: Iterable[Listener], rank_info: RankInfo, on_trouble: Callable[[str, str], object]
    ) -> None:
        self._channels: tuple[Channel, ...] = ()
        self._resumes = 0
        receivers = _open_all(listeners, rank_info, self._dropped)
        self.wants_steps = any(receiver.wants_steps for receiver in receivers)
        if not receivers:
            return
        self._reports = Channel(Callback(lambda event: on_trouble(event.kind, event.message)), lambda _: None)
        self._channels = tuple(Channel(receiver, self._report) for receiver in receivers)
        _OPEN.add(self)

    def send(self, event: Event) -> None:
        """Never waits for a receiver. The event is kept as it is, so its data must not change afterwards."""
        if event.kind == "resumed":
            self._resumes += 1
        queued, is_step = QueuedEvent(event, time.time(), self._resumes), event.kind == "step"
        for channel in self._channels:
            if channel.receiver.wants_steps if is_step else channel.receiver.wants(event):
                channel.put(queued)

    def close(self, seconds: float) -> None:
        """Give the receivers that long, all together, to take what waits. The rest is dropped."""
        channels, self._channels, self.wants_steps = self._channels, (), False
        if not channels:
            return
        deadline = time.monotonic() + seconds
        try:
            for channel in channels:
                channel.finish()
            for channel in channels:
                channel.wait(deadline - min(_FOR_REPORTS * seconds, 1.0))
        finally:
            for channel in channels:
                channel.abandon()
                channel.receiver.stop()
            self._reports.finish()
        self._reports.wait(deadline)

    def _report(self, message: str) -> None:
        self._reports.put(QueuedEvent(Event("receiver_failed", 0, message), 0.0, 0))

    def _dropped(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for channel in self._channels:
            counts[channel.receiver.name] += channel.dropped
        return counts

    def close_in_child(self) -> None:
        channels, self._channels, self.wants_steps = self._channels, (), False
        for channel in channels:
            channel.receiver.close_in_child()


def _close_all_in_child() -> None:
    """A data loader's workers are forked, and may outlive the job. They must not keep its port."""
    for dispatcher in list(_OPEN):
        dispatcher.close_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all_in_child)


def _open_all(
    listeners: Iterable[Listener], rank_info: RankInfo, dropped: Callable[[], Counter[str]]
) -> list[Receiver]:
    receivers: list[Receiver] = []
    try:
        for listener in listeners:
            if receiver := _open(listener, rank_info, dropped):
                receivers.append(receiver)
    except BaseException:
        for receiver in receivers:
            receiver.stop()
            receiver.close()
        raise
    return receivers


def _open(listener: Listener, rank_info: RankInfo, dropped: Callable[[], Counter[str]]) -> Receiver | None:
    """Each is imported only when it is used: two need an extra, and a job without any pays for none."""
    match listener:
        case Prometheus() if rank_info.first_on_host:
            from gradward._evidence.live.prometheus import PrometheusExporter

            return PrometheusExporter(listener, rank_info, dropped)
        case TensorBoard() if rank_info.first:
            from gradward._evidence.live.tensorboard import TensorBoardWriter

            return TensorBoardWriter(listener)
        case Webhook():
            from gradward._evidence.live.webhook import WebhookSender

            return WebhookSender(listener, rank_info)
        case Syslog():
            from gradward._evidence.live.syslog import SyslogSender

            return SyslogSender(listener, rank_info)
        case Prometheus() | TensorBoard():
            return None
        case _:
            return Callback(listener)
