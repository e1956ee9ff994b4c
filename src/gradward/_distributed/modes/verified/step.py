"""A step's checks: of the statistics before anyone is judged, and of the update before it is applied."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from gradward._core.aggregation.kernels import kernels_for
from gradward._core.aggregation.kernels.block import Block, Measure
from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.squares import LARGEST
from gradward._core.arrays import Floats
from gradward._core.detection.sketch import Sketcher
from gradward._distributed.modes.verified import notes
from gradward._distributed.modes.verified.audit import Evidence, audit
from gradward._distributed.modes.verified.claims import Blocks, Change, Measurement, Mix, Noise
from gradward._distributed.modes.verified.history import SharedSketcher
from gradward._distributed.modes.verified.session import Session

_CALM = 0.5  # Below this doubt, no honest rank objects, whatever its processor.
_PIECE = 1 << 22
_FIRST = np.zeros(1, dtype=np.int64)


class Step:
    """`row` is this rank's gradient and `inboxes` its shard of everyone's, both bucket by bucket."""

    def __init__(
        self, session: Session, noise: Noise, history: SharedSketcher, row: Blocks, inboxes: Blocks
    ) -> None:
        self._session, self._noise, self._history, self._inboxes = session, noise, history, inboxes
        self._row = self._by_owner(row)
        self._stacks = _stacked(self._row)
        self._measurements: list[Measurement] = []
        self._extra: tuple[torch.Tensor, Floats] | None = None
        self._mixed: tuple[Callable[[Blocks], torch.Tensor], torch.Tensor] | None = None

    def share(self, extra: torch.Tensor, into: Floats) -> None:
        self._extra = extra, into

    def mixed(self, compute: Callable[[Blocks], torch.Tensor], vector: torch.Tensor) -> None:
        self._mixed = compute, vector

    def summed(self, over: Callable[[Blocks], Rows], kind: Measure, change: Change | None) -> Floats:
        """The sum of what the owners measure. They commit to it first, and the coin comes after."""
        session, part = self._session, over(self._inboxes).measure(kind, change)
        extra, self._extra = self._extra, None
        mine = part.flatten() if extra is None else np.concatenate([part.flatten(), extra[0].cpu().numpy()])
        told = session.tell_numbers("its share of the statistics", mine)
        claim = Measurement(over, kind, change, told[:, : part.size].reshape(session.n, *part.shape))
        self._measurements.append(claim)

        sketcher, cells = Sketcher(session.flip(), self._noise.cells), self._noise.cells
        lines = _folded(sketcher, self._stacks)
        if extra is not None:
            lines = np.hstack([lines, self._history.of_own(self._row)])
        both = session.tell_numbers("the sketches of its gradient", lines)
        sketches = both[..., :cells]
        with np.errstate(all="ignore"):
            doubts = self._noise.doubts(errors := claim.errors(sketches))
            if extra is not None:
                doubts = np.maximum(doubts, self._noise.lasting_doubts(errors))
            self._settle(doubts, Evidence(self._row, self._inboxes, self._measurements, sketcher, sketches))
            if extra is not None:
                self._history.told = both[..., cells:].reshape(session.n, -1)
                extra[1][:] = notes.pooled(told[:, part.size :], session)
            total: Floats = np.add.accumulate(claim.parts)[-1]  # In rank order, as the plain exchange adds.
        return total

    def check(self, share: torch.Tensor, scale: float, update: Blocks) -> None:
        """`update` is what has arrived from the owners, and `share` what this rank has sent them."""
        session, mix, arrived = self._session, self._mix(share, scale), self._by_owner(update)
        key = session.flip()
        sketcher = Sketcher(key, self._noise.cells)
        folded = _folded(sketcher, _stacked(arrived))
        session.note("its share of the update", [_tag(key, theirs) for theirs in arrived])
        apart = [[_apart(mine, theirs)] for mine, theirs in zip(self._row, arrived, strict=True)]
        lines = np.hstack([_folded(sketcher, self._stacks), apart])
        told = session.tell_numbers("the sketches of its gradient", lines)
        sketches, distances = told[..., :-1], told[..., -1]
        with np.errstate(all="ignore"):
            width = sum(map(len, arrived[0]))
            doubts = mix.doubts(self._measurements[0].parts, width, sketches, folded, distances)
            # Only now is a liar's own row pinned down, by the update. So it is measured once more.
            for claim in self._measurements:
                doubts = np.maximum(doubts, self._noise.doubts(claim.errors(sketches)))
            known = self._row, self._inboxes, self._measurements, sketcher, sketches
            self._settle(doubts, Evidence(*known, mix, arrived, distances))

    def _settle(self, doubts: Floats, evidence: Evidence) -> None:
        session = self._session
        if (hearing := session.settle(np.flatnonzero(doubts >= 1).tolist())) is None:
            return
        # At the edge of overflow, one processor may doubt what another does not.
        calm = doubts.max() < _CALM and all((claim.parts < LARGEST).all() for claim in self._measurements)
        session.vote("having grounds to object", hearing.objectors if calm else ())
        for owner in hearing.doubted:
            self._noise.forget(owner)
            audit(session, owner, evidence)

    def _mix(self, share: torch.Tensor, scale: float) -> Mix:
        if self._mixed is None:
            raise RuntimeError("The update is no mix of the rows, so it cannot be checked.")
        compute, vector = self._mixed
        factor = 1.0 if share is vector else scale  # A rule with a radius works on unscaled rows.
        weights = compute([torch.eye(self._session.n, dtype=torch.float64, device="cpu")]).numpy()
        kinds = [torch.finfo(inbox.dtype) for inbox in self._inboxes]
        floor = max(kind.tiny * kind.eps for kind in kinds) * max(factor, 1)
        precision = max(kind.eps for kind in kinds)
        return Mix(lambda blocks: compute(blocks) * factor, weights * factor, precision, floor)

    def _by_owner(self, buckets: Blocks) -> list[Blocks]:
        shares = [bucket.split(self._session.exchange.shares(len(bucket))) for bucket in buckets]
        return list(zip(*shares, strict=True))


def _stacked(shards: list[Blocks]) -> list[Rows]:
    """Neighbouring shards of one shape as the rows of a matrix, with no copy, so that one call folds all."""
    stacks = []
    for widths, alike in itertools.groupby(shards, lambda parts: [part.shape[0] for part in parts]):
        first, *rest = alike
        shapes = (((1 + len(rest), width), (width, 1)) for width in widths)
        stacks.append(Rows.of([part.as_strided(*shape) for part, shape in zip(first, shapes, strict=True)]))
    return stacks


def _folded(sketcher: Sketcher, stacks: list[Rows]) -> Floats:
    return torch.cat([sketcher(rows) for rows in stacks]).cpu().numpy()


def _apart(mine: Blocks, theirs: Blocks) -> float:
    kernels, total = kernels_for(mine[0].device), 0.0
    for row, update in zip(mine, theirs, strict=True):
        for one, other in zip(_pieces(row), _pieces(update), strict=True):
            total += float(kernels.measure(Block(one[None], _FIRST, other), "norms"))
    return total


def _tag(key: bytes, parts: Blocks) -> bytes:
    """GMAC as a hash: much faster than SHA-256, and safe since the key comes after the data are fixed."""
    tagger = Cipher(algorithms.AES(key), modes.GCM(bytes(12))).encryptor()
    for part in parts:
        for piece in _pieces(part):
            tagger.authenticate_additional_data(piece.view(torch.uint8).cpu().numpy().data)
    tagger.finalize()
    return tagger.tag


def _pieces(part: torch.Tensor) -> Blocks:
    return part.split(_PIECE) if part.numel() > _PIECE else [part] * bool(part.numel())
