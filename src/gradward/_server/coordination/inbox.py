"""Stores the gradients that workers upload in one step."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from gradward._server.protocol.schema import ModelSchema
from gradward._server.protocol.tensors import TensorWriter
from gradward._server.protocol.wire import CHUNK, malformed

_SPARE = 2  # Room for this many times the planned workers. Pages that nobody has written cost nothing.


@dataclass
class Upload:
    """One worker's gradient and buffers, as they arrive."""

    slot: int
    targets: tuple[torch.Tensor, torch.Tensor]
    writer: TensorWriter
    loss: float | None
    live: bool = True  # Not once its step has closed, or a newer upload has taken its place.


class Inbox:
    """A matrix with a row for each sender, allocated once and reused in every step.

    Row 0 stays zero, and stands in for a worker that is barred.
    """

    def __init__(self, dtype: torch.dtype, width: int, buffer_bytes: int, planned: int) -> None:
        self._dtype, self._widths = dtype, (width * dtype.itemsize, buffer_bytes)
        self.submission_bytes = sum(self._widths)
        self.rows, self.buffers = self._room(_SPARE * planned + 1)
        self.uploads: dict[str, Upload] = {}
        self.whole: dict[str, Upload] = {}

    @classmethod
    def for_model(cls, schema: ModelSchema, planned: int) -> Self:
        return cls(schema.dtype, sum(schema.sizes.values()), schema.nbytes("buffer"), planned)

    def begin(self, name: str, loss: float | None) -> Upload:
        self.drop(name)
        taken = {upload.slot for upload in self.uploads.values()}
        slot = min(set(range(1, len(taken) + 2)) - taken)
        if slot == len(self.rows):
            self.rows, self.buffers = self._room(_SPARE * slot)
        targets = self.rows[slot], self.buffers[slot]
        upload = self.uploads[name] = Upload(slot, targets, TensorWriter(targets), loss)
        return upload

    def feed(self, name: str, upload: Upload, chunk: bytes) -> None:
        if not upload.live:
            return
        if len(chunk) != (due := min(CHUNK, upload.writer.left)):  # Tiny chunks would be a flood.
            raise malformed(f"a chunk has {len(chunk):,} bytes where {due:,} are due")
        upload.writer.feed(chunk)
        if not upload.writer.left:
            self.whole[name] = upload

    def drop(self, name: str) -> None:
        self.whole.pop(name, None)
        if (upload := self.uploads.pop(name, None)) is not None:
            upload.live = False

    def close(self) -> dict[str, Upload]:
        """The complete uploads. From now on nothing is written until the next `begin`."""
        whole = dict(self.whole)
        for upload in whole.values():
            if upload.targets[0].data_ptr() != self.rows[upload.slot].data_ptr():  # The inbox has grown.
                self.rows[upload.slot], self.buffers[upload.slot] = upload.targets
        for name in list(self.uploads):
            self.drop(name)
        return whole

    def _room(self, height: int) -> tuple[torch.Tensor, torch.Tensor]:
        # Unlike torch's, numpy's zeros are not written, so they take no memory until they are used.
        rows, buffers = (torch.from_numpy(np.zeros((height, width), np.uint8)) for width in self._widths)
        return rows.view(self._dtype), buffers
