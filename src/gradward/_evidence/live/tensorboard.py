"""Writes TensorBoard's event files.

TensorBoard's own writer has a thread that dies of the first error, and loads TensorFlow if it is there.
"""

import html
import io
import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, types_pb2  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

from gradward._base.errors import ConfigError
from gradward._base.events import Event
from gradward._base.text import printable
from gradward._evidence.live.job_state import JobState, is_later_pass, left_out, step_scalars
from gradward._evidence.live.listeners import TensorBoard
from gradward._evidence.live.receiver import DeliveryError, QueuedEvent, Receiver, cause_of, clipped

_MOST_BUFFERED, _LONGEST_TEXT = 1 << 16, 4000


class TensorBoardWriter(Receiver):
    """A receiver that writes each step's scalars, and each event's text, to TensorBoard's event files."""

    wants_steps = True

    def __init__(self, listener: TensorBoard) -> None:
        self.name, self._folder = repr(listener), Path(os.path.expanduser(listener.folder)).absolute()
        self._state = JobState()
        self._texts_at_step: dict[str, tuple[int, int]] = {}
        # Not the file's own buffer, which a forked child would write out a second time.
        self._buffer = io.BytesIO()
        self._file: io.FileIO | None = None
        try:
            self._write(b"")
        except OSError as error:
            raise ConfigError(
                f"{listener!r} cannot write there: {cause_of(error)}. Choose a folder that this user may "
                "write to."
            ) from None

    def deliver(self, queued: QueuedEvent) -> None:
        event = queued.event
        self._state.update(queued)
        entry = event_pb2.Event(wall_time=queued.time, step=event.step)
        for tag, value in self._scalars(event).items():
            entry.summary.value.add(tag=f"gradward/{tag}", simple_value=value)
        if event.kind not in ("step", "metric"):
            self._add_text(entry.summary, event)
        RecordWriter(self._buffer).write(entry.SerializeToString())
        if self._buffer.tell() > _MOST_BUFFERED:
            self.flush()

    def flush(self) -> None:
        data, self._buffer = self._buffer.getvalue(), io.BytesIO()
        try:
            self._write(data)
        except OSError as error:
            raise DeliveryError(cause_of(error), retryable=False) from None

    def close(self) -> None:
        if (file := self._file) is not None:
            self._file = None
            file.close()

    def _scalars(self, event: Event) -> Mapping[str, float]:
        named = {"named_workers": len(self._state.named)}
        if event.kind != "step":
            if event.kind == "metric":
                return {"metric": event.data["value"]}
            return named if event.kind in ("named", "pardoned") else {}
        if is_later_pass(event):  # TensorBoard keeps one value for a tag and a step.
            return {}
        return {**step_scalars(event.data), **named, "left_out_workers": len(left_out(event))}

    def _add_text(self, summary: Any, event: Event) -> None:
        # TensorBoard keeps one value for a tag and a step, so that step's second verdict needs its own tag.
        step, count = self._texts_at_step.get(event.kind, (None, 0))
        count = count + 1 if step == event.step else 1
        self._texts_at_step[event.kind] = event.step, count
        value = summary.value.add(tag=f"gradward/events/{event.kind}" + (f"/{count}" if count > 1 else ""))
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = types_pb2.DT_STRING
        # Markdown leaves a block of HTML alone, and this is also right with the page's Markdown switched off.
        text = html.escape(clipped(printable(event.message), _LONGEST_TEXT), quote=False)
        value.tensor.string_val.append(f"<p>{text}</p>".encode())

    def _write(self, data: bytes) -> None:
        if self._file is None:
            self._file = self._create()
            data = _preamble() + data
        whole = self._file.tell()
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._give_up(self._file, whole)
            raise

    def _give_up(self, file: io.FileIO, whole: int) -> None:
        """Readers stop for good at half a record, so what follows a full disk goes to a new file."""
        self.close()
        if not whole:
            Path(str(file.name)).unlink(missing_ok=True)

    def _create(self) -> io.FileIO:
        self._folder.mkdir(parents=True, exist_ok=True)
        # Readers take the files in the order of their names.
        name = f"events.out.tfevents.{time.time():017.6f}.gradward.{secrets.token_hex(4)}"
        return io.FileIO(self._folder / name, "x")


def _preamble() -> bytes:
    buffer = io.BytesIO()
    entry = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
    RecordWriter(buffer).write(entry.SerializeToString())
    return buffer.getvalue()
