"""Every rank does one owner's work again, exactly. It costs as much traffic as half a step, so it is rare."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gradward._core.aggregation.rows import Rows
from gradward._core.arrays import Floats
from gradward._core.detection.sketch import Sketcher
from gradward._distributed.modes.verified.claims import Blocks, Measurement, Mix
from gradward._distributed.modes.verified.session import Session, digest, split
from gradward._distributed.replicas import digests

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Evidence:
    row: Sequence[Blocks]  # This rank's gradient, by owner.
    inboxes: Blocks
    measurements: Sequence[Measurement]
    sketcher: Sketcher
    sketches: Floats  # By sender, then by owner.
    mix: Mix | None = None
    update: Sequence[Blocks] = ()  # By owner.
    distances: Floats | None = None  # From the update, by sender, then by owner.


def audit(session: Session, owner: int, evidence: Evidence) -> None:
    """Returns if the owner and the senders have all told the truth."""
    n = session.n
    session.audits += 1
    blocks = [session.direct(part) if len(part) else part.new_empty((n, 0)) for part in evidence.row[owner]]
    if session.rank == owner:  # It answers for the rows that it got in the first place.
        blocks = list(evidence.inboxes)
    mine = [digest(b"".join(digests.of_tensor(block[rank]) for block in blocks)) for rank in range(n)]
    table = [split(report, n) for report in session.declare(b"".join(mine))]
    disputes = [(s, r) for s in range(n) for r in range(n) if table[r][s] != table[s][s]]
    session.contest("the gradient that was sent", disputes)

    right = all(claim.holds(owner, blocks) for claim in evidence.measurements)
    session.vote("its share of the statistics", () if right else [owner])
    if evidence.mix is not None:
        right = evidence.mix.holds(blocks, torch.cat(list(evidence.update[owner])))
        session.vote("its share of the update", () if right else [owner])
    session.vote("the sketches of its gradient", _false_witnesses(owner, Rows.of(blocks), evidence))


def _false_witnesses(owner: int, rows: Rows, evidence: Evidence) -> list[int]:
    lengths = np.sqrt(rows.measure("norms"))
    error = np.abs(evidence.sketches[:, owner] - evidence.sketcher(rows).cpu().numpy()).max(1)
    # The sum of the absolute values bounds a cell's rounding, also where squares are too small for float64.
    peaks = sum(block.double().abs().sum(1) for block in rows.blocks)
    false = ~(error <= _ROUNDING * torch.as_tensor(peaks).cpu().numpy())
    if evidence.distances is not None:
        true = rows.around(torch.cat(list(evidence.update[owner]))).measure("norms")
        false |= ~np.isclose(evidence.distances[:, owner], true, _ROUNDING, 1e-300) & np.isfinite(true)
    return [int(rank) for rank in np.flatnonzero(false & np.isfinite(lengths))]
