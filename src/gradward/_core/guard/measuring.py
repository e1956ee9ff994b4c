"""A step's one exchange between the ranks, which measures the gradients and carries all else."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from gradward._base.errors import ConfigError, QuorumError
from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Floats, lower_median, split_columns, to_device
from gradward._core.detection.own_summary import tensor_sizes, whole_squares
from gradward._core.detection.summaries import BATCH_FIELDS, CELLS, TOKENS
from gradward._core.guard.readings import METADATA, READING_COLUMNS
from gradward._core.guard.step import OwnGradient, StepInputs, StepMeasurements

_ABSENT = -1
# Above any number of shards, so that one sum holds both this flag's count and another's.
_FURTHER_PASS = 1 << 15
HEADER_FIELDS = 3  # The checksum, its square and the flags.
CHECKSUMS = 1 << 18  # Few enough that the sum of all shards' squares is exact.


def measure_with(rows: Rows, parts: Sequence[torch.Tensor], distances: bool) -> tuple[Rows, list[Floats]]:
    """The rows with their lengths or `distances` measured, and `parts` summed in that same exchange."""
    if rows.is_whole and rows.device.type == "cpu":  # There is nothing to sum, and no device to wait for.
        (rows.distances if distances else rows.norms)()
        return rows, [part.cpu().numpy() for part in parts]
    extra = torch.cat([part.flatten() for part in parts])
    rows = rows.sharing_next_total(extra, summed := np.empty(len(extra)))
    (rows.distances if distances else rows.norms)()
    pieces = np.split(summed, np.cumsum([part.numel() for part in parts[:-1]]))
    return rows, [piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def gather_with(
    own: OwnGradient, parts: Sequence[torch.Tensor], shard: int, shards: int, width: int
) -> tuple[Rows, list[Floats], Floats]:
    """As `measure_with`, for the parts that `measure_step` lists, and with every rank's `extra`.

    Those parts have places for all ranks. Each rank sends only its own, so traffic grows in line with them.
    """
    _, header, batches, nominations, sums = parts
    line, sizes = own.summary.line, slice(CELLS, CELLS + 2 * own.summary.tensors)
    readings, moments = sums.tensor_split([shards * READING_COLUMNS])
    pieces = (
        torch.cat([line[:CELLS], tensor_sizes(line[sizes]), line[sizes.stop :]]),
        *(header[:HEADER_FIELDS], header[HEADER_FIELDS + shard, None], batches[shard], nominations.view(-1)),
        *(readings.view(shards, -1)[shard], moments, own.extra),
    )
    mine = torch.cat(pieces)
    if own.gather_parts is not None:
        mine = _merged(*own.gather_parts(mine).split(list(map(len, pieces)), 1))
    table = gather_checked(mine, own.gather)
    lines, flags, scales, said, nominated, read, summed, extra = split_columns(table, map(len, pieces))
    squares = whole_squares(lines[:, CELLS : CELLS + own.summary.tensors])
    rows = Rows.of_sketches(torch.from_numpy(lines[:, :CELLS]), width, squares)
    with np.errstate(invalid="ignore", over="ignore"):
        totals = nominated.sum(0).reshape(nominations.shape), np.append(read, summed.sum(0))
    return rows, [lines, np.append(flags.sum(0), scales), said, *totals], extra


def _merged(*tables: torch.Tensor) -> torch.Tensor:
    """One worker's line, from those of the ranks that it spans. A shared tensor's sizes add up."""
    lines, flags, scales, batches, nominated, readings, moments, extra = tables

    def total(table: torch.Tensor) -> torch.Tensor:
        return functools.reduce(torch.add, table.unbind())  # In an order that is the same on any processor.

    def first_given(table: torch.Tensor) -> torch.Tensor:
        return table.gather(0, (table != 0).byte().argmax(0, keepdim=True))[0]

    header, read = flags.amax(0), first_given(readings.flip(0))  # The last stage has the loss.
    header[1] = flags[:, 1].min()  # So the square fits the checksum only if all have the same.
    read[METADATA] = readings[:, METADATA].max()
    said = first_given(scales), first_given(batches)
    said[1][TOKENS] = total(batches[:, TOKENS])
    return torch.cat([total(lines), header, *said, total(nominated), read, total(moments), total(extra)])


def gather_checked(line: torch.Tensor, gather: Callable[[torch.Tensor], torch.Tensor]) -> Floats:
    """Every rank's line of float64, on the host. Ranks that read different ones would decide differently."""
    bits = line.view(torch.int64)
    table = gather(torch.cat([bits, bits.sum(0, keepdim=True)])).cpu().numpy()
    if (table[:, :-1].sum(1) != table[:, -1]).any():
        raise QuorumError(
            "The ranks' summaries were altered on their way to this rank, so no update was made. Check its "
            "network and its memory, and restart the job."
        )
    lines: Floats = table[:, :-1].view(np.float64)
    return lines


def measure_step(
    rows: Rows,
    inputs: StepInputs,
    summaries: torch.Tensor,
    nominations: torch.Tensor,
    *,
    distances: bool,
    checksum: int,
    lost: bool,
    shard: int,
    shards: int,
) -> tuple[StepMeasurements, Floats]:
    """Measure the gradients, and sum the shards' parts of the `summaries`. All else travels in the same sum.

    `checksum` is a short one of the state that the shards must agree on. With `inputs.own`, the table that
    comes back has each rank's own summary instead.
    """
    header = np.zeros(HEADER_FIELDS + shards)
    flags = lost + _FURTHER_PASS * (inputs.same_step and not inputs.absent)
    header[:HEADER_FIELDS] = checksum, checksum**2, flags
    header[HEADER_FIELDS + shard] = _ABSENT * inputs.absent
    mine = to_device(header, rows.device)
    if inputs.scale is not None and not inputs.absent:
        mine[HEADER_FIELDS + shard] = inputs.scale.reshape(())
    said = mine.new_zeros((rows.n, BATCH_FIELDS)) if inputs.batches is None else inputs.batches
    parts = summaries, mine, said, nominations, mine[:0] if inputs.extra_sums is None else inputs.extra_sums
    if inputs.own is None:
        (rows, totals), extra = measure_with(rows, parts, distances), None
    else:
        rows, totals, extra = gather_with(inputs.own, parts, shard, shards, rows.layout.whole_width)
    table, shared, batches, nominated, extra_sums = totals
    checksums, squares, flags = map(int, shared[:HEADER_FIELDS])
    further, anyone_lost = divmod(flags, _FURTHER_PASS)
    # The checksums have no variance exactly when all are the same, and every rank sees that alike.
    if checksums**2 != shards * squares:
        raise ConfigError(
            "The ranks' guards disagree on the step or on the evidence, so no update was made. Call "
            "pardon() on every rank at the same step, and load_state_dict() on every rank with states "
            "from the same step of one run."
        )
    scales = np.broadcast_to(shared[-shards:], rows.n)
    present = scales != _ABSENT
    measured = StepMeasurements(
        rows=rows,
        finite=np.isfinite(rows.norms().value),
        present=present,
        scale=lower_median(scales[present]),
        batches=np.where((batches > 0) & (batches < np.inf), batches, 0),
        nominations=nominated,
        lost_sketches=bool(anyone_lost),
        extra_sums=extra_sums,
        extra=extra,
        same_step=bool(2 * further > np.count_nonzero(shared[-shards:] != _ABSENT)),
    )
    return measured, table
