"""The server's replay audits. It is trusted, so it draws in secret and needs no second opinion."""

import math
import random

import numpy as np
import torch

from gradward._aggregation.rows import Rows
from gradward._detection import blame
from gradward._guard.engine import Engine
from gradward._guard.look import Look, Proof
from gradward._guard.summary import Summary
from gradward._protocol.blueprint import Blueprint
from gradward._replay import gaps
from gradward._replay.dice import seed_of
from gradward._replay.docket import Docket
from gradward._replay.replayer import Job, Replayer
from gradward._replay.terms import ReplayTerms, usual_tolerance

# A worker's loss scale is its own affair. This one keeps float16 from underflowing, and changes nothing else.
_SCALES = (2.0**12, 1.0)


class Auditor:
    """Make it while the model is in the modes that the workers train in."""

    def __init__(self, terms: ReplayTerms, model: object, seed: int) -> None:
        blueprint = Blueprint.of(model)
        weights = blueprint.tensors("trained")
        self._replayer = Replayer(terms.rebuild, blueprint.model, weights, modes=True)
        self._docket = Docket(
            terms.share, usual_tolerance(weights) if terms.tolerance is None else terms.tolerance
        )
        self._seed, self._draw = seed, random.SystemRandom()
        self.terms = {"share": self._docket.share, "tolerance": self._docket.tolerance}

    def seed(self, name: str, step: int) -> int:
        return seed_of(self._seed, name, step)

    def amended(self, summary: Summary) -> Summary:
        docket = self._docket
        return Summary(summary, replay=docket.summary(), not_covered=docket.gaps(summary["not_covered"]))

    def audit(self, engine: Engine, look: Look) -> list[Proof]:
        """Called once the step is sealed, and before the model moves."""
        docket, self._replayer.trouble = self._docket, None
        senders = np.flatnonzero(look.finite & ~engine.named).tolist()
        drawn = [at for at in senders if docket.on_trial or self._draw.random() < docket.share]
        found = {at: self._compare(engine, look, at)[0] for at in drawn}
        if any(gap > docket.tolerance for gap in found.values()):  # The rest show whose fault that is.
            found |= {at: self._compare(engine, look, at)[0] for at in senders if at not in found}
        missed = {at: gap for at, gap in found.items() if gap > docket.tolerance}
        if missed and 2 * len(missed) >= len(senders):
            docket.note_void(engine, missed.values(), len(senders), self._replayer.trouble)
            return []
        proofs = [proof for at in missed if (proof := self._convict(engine, look, at))]
        if found:
            docket.note(engine, len(found), found.keys() - missed.keys())
        return proofs

    def _convict(self, engine: Engine, look: Look, position: int) -> Proof | None:
        gap, job, replay = self._compare(engine, look, position)
        limit = max(self._docket.tolerance, self._replayer.leeway(job))
        if replay is None or not gap > limit:
            engine.roster.notice("replay_unsettled", engine.steps, [position])
            return None
        affected = blame.most_changed(look.rows, position, engine.parameters or {}, replay)
        return self._docket.proof(engine, position, gap, limit, "the server", affected)

    def _compare(self, engine: Engine, look: Look, position: int) -> tuple[float, Job, torch.Tensor | None]:
        name = str(engine.settings.workers[position])
        for scale in _SCALES:
            job = Job(name, engine.steps, self.seed(name, engine.steps), scale)
            if (parts := self._replayer.gradient(job)) is None:
                break
            replay = torch.cat([part.flatten().to("cpu", look.rows.dtype) for part in parts]).div_(scale)
            if replay.isfinite().all():
                return _gap(look.rows.average_of([position]), replay), job, replay
        return math.inf, job, None


def _gap(sent: torch.Tensor, replay: torch.Tensor) -> float:
    """A worker may clip its gradient before it sends it, so a shorter one is judged by its direction."""
    pair = torch.stack([sent, replay]).to(torch.promote_types(sent.dtype, torch.float32))
    lengths = Rows.of([pair]).norms().log2()
    if -math.inf < lengths[0] < lengths[1]:
        pair[1] *= 2.0 ** float(lengths[0] - lengths[1])
    return float(gaps.between(Rows.of([pair]))[0, 1])
