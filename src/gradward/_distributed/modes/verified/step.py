"""A step's checks: of the statistics before anyone is judged, and of the update before it is applied."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from gradward._core import (
    BATCH_FIELDS,
    HEADER_FIELDS,
    LARGEST,
    METADATA,
    NOMINATED,
    NOMINATION_FIELDS,
    READING_COLUMNS,
    TOKENS,
    Block,
    Floats,
    Measure,
    Mixing,
    Rows,
    Sketcher,
    kernels_for,
    lower_median,
)
from gradward._distributed.modes.verified.claims import (
    Blocks,
    Change,
    Evidence,
    SketchNoise,
    StatisticsClaim,
    UpdateClaim,
    audit,
)
from gradward._distributed.modes.verified.session import Lie, Session
from gradward._distributed.modes.verified.summaries import SelfSummariser

_GROUNDLESS = 0.5  # Below this doubt, no honest rank objects, whatever its processor.
_PIECE = 1 << 22
_FIRST_ROW = np.zeros(1, dtype=np.int64)

_STATE_SUBJECT = "the guard's state, unless pardon() or load_state_dict() was not called alike on every rank"
_LARGEST_EXTRA = 1e100
_MOST_TOKENS = 4  # Times the median, up or down. Tokens excuse a long gradient, and nobody can check them.


class StepVerifier:
    """Checks the owners' claims in one step.

    `gradient` is this rank's and `inboxes` its shard of everyone's, both bucket by bucket.
    """

    def __init__(
        self, session: Session, noise: SketchNoise, shared: SelfSummariser, gradient: Blocks, inboxes: Blocks
    ) -> None:
        self._session, self._noise, self._shared, self._inboxes = session, noise, shared, inboxes
        self._gradient = shared.shards = self._by_owner(gradient)
        self._stacks = _stacked(self._gradient)
        self._measurements: list[StatisticsClaim] = []
        self._extra: tuple[torch.Tensor, Floats] | None = None
        self._mixed: tuple[Callable[[Blocks], torch.Tensor], torch.Tensor] | None = None

    def add_to_next_sum(self, extra: torch.Tensor, into: Floats) -> None:
        self._extra = extra, into

    def note_mix(self, compute: Callable[[Blocks], torch.Tensor], vector: torch.Tensor) -> None:
        self._mixed = compute, vector

    def checked_total(self, over: Callable[[Blocks], Rows], kind: Measure, change: Change | None) -> Floats:
        """The sum of what the owners measure. The sketches' key is drawn after they have sent it."""
        session, part = self._session, over(self._inboxes).measure(kind, change)
        extra, self._extra = self._extra, None
        mine = part.flatten() if extra is None else np.concatenate([part.flatten(), extra[0].cpu().numpy()])
        reported = session.gather_numbers("its share of the statistics", mine)
        claim = StatisticsClaim(over, kind, change, reported[:, : part.size].reshape(session.n, *part.shape))
        self._measurements.append(claim)

        sketcher, cells = Sketcher(session.toss_coin(), self._noise.cells), self._noise.cells
        lines = _sketched(sketcher, self._stacks)
        if extra is not None:
            own = self._shared.line  # In as many pieces as `lines` has lines.
            lines = np.hstack([lines, np.pad(own, (0, -len(own) % session.n)).reshape(session.n, -1)])
        both = session.gather_numbers("the sketches of its gradient", lines)
        sketches = both[..., :cells]
        with np.errstate(all="ignore"):
            doubts = self._noise.doubts(errors := claim.errors(sketches))
            if extra is not None:
                doubts = np.maximum(doubts, self._noise.lasting_doubts(errors))
            self._resolve_doubts(
                doubts, Evidence(self._gradient, self._inboxes, self._measurements, sketcher, sketches)
            )
            if extra is not None:
                self._shared.reported = both[..., cells:].reshape(session.n, -1)[:, : len(self._shared.line)]
                extra[1][:] = _checked_sum(reported[:, part.size :], session)
            total: Floats = np.add.accumulate(claim.parts)[-1]  # In rank order, as the plain exchange adds.
        return total

    def check_update(self, share: torch.Tensor, scale: float, update: Blocks) -> None:
        """`update` is what has arrived from the owners, and `share` what this rank has sent them."""
        session, mix, arrived = self._session, self._mix(share, scale), self._by_owner(update)
        key = session.toss_coin()
        sketcher = Sketcher(key, self._noise.cells)
        update_sketches = _sketched(sketcher, _stacked(arrived))
        session.add_to_transcript("its share of the update", [_tag(key, theirs) for theirs in arrived])
        gaps = [
            [_squared_distance(mine, theirs)] for mine, theirs in zip(self._gradient, arrived, strict=True)
        ]
        lines = np.hstack([_sketched(sketcher, self._stacks), gaps])
        reported = session.gather_numbers("the sketches of its gradient", lines)
        sketches, distances = reported[..., :-1], reported[..., -1]
        with np.errstate(all="ignore"):
            width = sum(map(len, arrived[0]))
            doubts = mix.doubts(self._measurements[0].parts, width, sketches, update_sketches, distances)
            # Only the update pins down a liar's own gradient, so the measurements are checked once more.
            for claim in self._measurements:
                doubts = np.maximum(doubts, self._noise.doubts(claim.errors(sketches)))
            known = self._gradient, self._inboxes, self._measurements, sketcher, sketches
            self._resolve_doubts(doubts, Evidence(*known, mix, arrived, distances))

    def _resolve_doubts(self, doubts: Floats, evidence: Evidence) -> None:
        session = self._session
        if (objections := session.compare_transcripts(np.flatnonzero(doubts >= 1).tolist())) is None:
            return
        # At the edge of overflow, one processor may doubt what another does not.
        groundless = doubts.max() < _GROUNDLESS and all(
            (claim.parts < LARGEST).all() for claim in self._measurements
        )
        session.vote("having grounds to object", objections.objectors if groundless else ())
        for owner in objections.doubted:
            self._noise.forget(owner)
            audit(session, owner, evidence)

    def _mix(self, share: torch.Tensor, scale: float) -> UpdateClaim:
        if self._mixed is None:
            raise RuntimeError("The update is no mix of the rows, so it cannot be checked.")
        compute, vector = self._mixed
        factor = 1.0 if share is vector else scale  # A rule with a radius works on unscaled rows.
        weights = compute([torch.eye(self._session.n, dtype=torch.float64, device="cpu")]).numpy()
        kinds = [torch.finfo(inbox.dtype) for inbox in self._inboxes]
        floor = max(kind.tiny * kind.eps for kind in kinds) * max(factor, 1)
        precision = max(kind.eps for kind in kinds)
        return UpdateClaim(lambda blocks: compute(blocks) * factor, weights * factor, precision, floor)

    def _by_owner(self, buckets: Blocks) -> list[Blocks]:
        shares = [bucket.split(self._session.exchange.shares(len(bucket))) for bucket in buckets]
        return list(zip(*shares, strict=True))


def _stacked(shards: list[Blocks]) -> list[Rows]:
    """Neighbouring shards of one shape as a matrix, so that one call sketches them, with no copy."""
    stacks = []
    for widths, alike in itertools.groupby(shards, lambda parts: [part.shape[0] for part in parts]):
        first, *rest = alike
        shapes = (((1 + len(rest), width), (width, 1)) for width in widths)
        stacks.append(Rows.of([part.as_strided(*shape) for part, shape in zip(first, shapes, strict=True)]))
    return stacks


def _sketched(sketcher: Sketcher, stacks: list[Rows]) -> Floats:
    return torch.cat([sketcher(rows) for rows in stacks]).cpu().numpy()


def _squared_distance(mine: Blocks, theirs: Blocks) -> float:
    kernels, total = kernels_for(mine[0].device), 0.0
    for gradient, update in zip(mine, theirs, strict=True):
        for one, other in zip(_pieces(gradient), _pieces(update), strict=True):
            total += float(kernels.measure(Block(one[None], _FIRST_ROW, other), "norms"))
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


@dataclass(frozen=True)
class CheckedRows(Rows):
    """Rows whose sums count only once they have been checked.

    They hand each sum and each weighted mean to `verifier`, as a function that any rank can apply to any
    shard.
    """

    verifier: StepVerifier = field(kw_only=True)

    def sharing_next_total(self, extra: torch.Tensor, into: Floats) -> Rows:
        self.verifier.add_to_next_sum(extra, into)
        return self

    def measure(self, kind: Measure, change: Change | None = None) -> Floats:
        return self.verifier.checked_total(self._over, kind, change)

    def mixed_vector(self, mixing: Mixing) -> torch.Tensor:
        vector = super().mixed_vector(mixing)
        self.verifier.note_mix(lambda blocks: self._over(blocks).mixed_vector(mixing), vector)
        return vector

    def _over(self, blocks: Blocks) -> Rows:
        """The same choice of rows, and the same stages, over other columns."""
        return replace(Rows.of(blocks), index=self.index, n=self.n, changes=self.changes)


def _checked_sum(parts: Floats, session: Session) -> Floats:
    """Sum the numbers that travel with a step's statistics, taking from each rank only its own entries.

    In a plain sum, one rank could write into another's place. `measure_step` and `Monitor.extra_sums` set the
    layout.
    """
    n, ranks = session.n, np.arange(session.n)
    widths = HEADER_FIELDS, n, n * BATCH_FIELDS, NOMINATED * NOMINATION_FIELDS, n * READING_COLUMNS
    headers, scales, batches, nominations, lines, moments = np.split(parts, np.cumsum(widths), axis=1)

    held = [each.tobytes() for each in headers]
    ((usual, votes),) = Counter(held).most_common(1)
    if votes < n:
        if 2 * votes <= n:  # No minority can cause that. The guard refuses unequal checksums by itself.
            headers = np.stack([ranks, ranks**2, 0 * ranks], axis=1).astype(np.float64)
        else:
            session.refuse(Lie(_STATE_SUBJECT, tuple(rank for rank in range(n) if held[rank] != usual)))

    own_lines = lines.reshape(n, n, READING_COLUMNS)[ranks, ranks]
    own_lines[:, METADATA] = _bounded(own_lines[:, METADATA])
    own_batches = _bounded(batches.reshape(n, n, BATCH_FIELDS)[ranks, ranks])
    typical = lower_median(tokens := own_batches[:, TOKENS])
    np.clip(tokens, typical / _MOST_TOKENS * (tokens > 0), typical * _MOST_TOKENS, out=tokens)
    return np.concatenate(
        [
            headers.sum(0),
            _bounded(np.diagonal(scales)),  # So that nobody can claim to have run out of data.
            own_batches.flatten(),
            np.clip(np.nan_to_num(nominations), -_LARGEST_EXTRA, _LARGEST_EXTRA).sum(0),
            own_lines.flatten(),
            np.clip(np.nan_to_num(moments), -_LARGEST_EXTRA, _LARGEST_EXTRA).sum(0),
        ]
    )


def _bounded(values: Floats) -> Floats:
    bounded: Floats = np.clip(np.nan_to_num(values), 0, _LARGEST_EXTRA)
    return bounded
