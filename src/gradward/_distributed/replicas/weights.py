"""Keeps a DDP job's replicas the same: when they are compared, and what follows from a difference."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from gradward._base.errors import ArtefactError, QuorumError
from gradward._base.text import listed
from gradward._core import Engine, Flags
from gradward._distributed.exchange import Exchange
from gradward._distributed.job import ModelFacts
from gradward._distributed.replicas.comparison import (
    Differences,
    compare,
    copy_optimizer_state,
    is_plain,
)
from gradward._distributed.replicas.digests import Digests, combined_digest, sha256_digests, tensor_digest

# Summing this many bytes a step is lost in the cost of the step.
_BYTES_A_STEP, _LEAST_INTERVAL, _MOST_INTERVAL = 1 << 17, 20, 1000
_WRAPPERS = ("module.", "_orig_mod.")


class Weights:
    """Compares the replicas' weights, repairs those that differ from most, and names their ranks."""

    def __init__(
        self,
        model: ModelFacts,
        optimizers: Sequence[Optimizer],
        exchange: Exchange,
        interval: int | None,
        digests: Digests,
    ) -> None:
        module, reduced, ignored = model.module, model.parameters, model.ignored
        self._module, self._optimizers, self._exchange = module, optimizers, exchange
        self._ignored, self._reduced, self.digests = ignored, list(reduced), digests
        self._shapes = {parameter.shape for parameter in reduced.values()}
        self.reached: set[int] = set()  # The positions in `reduced` that have had a gradient on this rank.
        self.by_script: list[str] = []  # Frozen parameters that the script has changed on some ranks only.
        # A lookup rescales the rows that it reads, so these tables differ even in a healthy job.
        rescaled = {
            id(table.weight)
            for table in module.modules()
            if isinstance(table, nn.Embedding | nn.EmbeddingBag) and table.max_norm is not None
        }
        self.unchecked = ignored | {
            name for name, value in module.named_parameters() if id(value) in rescaled or not is_plain(value)
        }
        size = sum(tensor.nbytes for tensor in self.parameters().values())
        self.interval = interval or min(max(size // _BYTES_A_STEP, _LEAST_INTERVAL), _MOST_INTERVAL)
        self.uneven = False  # Ranks have taken different numbers of steps, so their schedules may differ.
        self._agreed_at = 0

    def verify(
        self,
        engine: Engine,
        step: int,
        buffers: Mapping[str, torch.Tensor] | None = None,
        initial: bool = False,
    ) -> Differences:
        """Name and repair the ranks whose weights are not the majority's. `buffers` are for `vouch`."""
        digests, buffers = self.digests if buffers is None else sha256_digests, buffers or {}
        n, roster, policy = engine.n, engine.roster, engine.policy(step)
        repair = engine.settings.action != "watch"
        tensors = {**self.parameters(), **buffers}
        trained = functools.cache(self._trained)

        def may_differ(name: str, differing: list[int]) -> bool:
            """DDP leaves frozen weights to the script, which may keep an average of the model on one rank."""
            if name in buffers or name in trained():
                return False
            return tensors[name].shape in self._shapes or (0 in differing and not initial)

        everyone = np.ones(n, dtype=bool)
        found = compare(self._exchange, digests, tensors, everyone, n // 2 + 1, repair, may_differ)
        if found.by_script and "frozen_differs" not in roster.emitted_once:
            roster.emitted_once.add("frozen_differs")
            message = (
                f"At step {step}, the ranks differ in {listed(list(map(repr, found.by_script)), 3)}, which "
                "no gradient trains. They are left as they are, as in plain DDP. Unless the script changes "
                "them on some ranks only, as it may an average of the weights, check what each rank has "
                "loaded."
            )
            roster.emit("frozen_differs", step, message)
        self.by_script = found.by_script
        if found.disputed:
            roster.emit_once("replicas_differ", step, parameters=listed(list(map(repr, found.disputed)), 3))
        if found.differing and repair and found.source not in found.differing:
            copy_optimizer_state(self._exchange, self._optimizers, found.source, list(found.differing))
        for rank, names in sorted(found.differing.items()):
            if rank not in roster.verdicts and not self.uneven and rank in found.large:
                if policy.can_name(rank):
                    reason = f"{len(names)} of its {len(tensors)} weight tensors differed from the majority's"
                    reason += ", and were repaired" * repair
                    policy.name(rank, min(self._agreed_at, step), "weights", reason, tuple(names[:3]))
            elif repair and rank not in roster.verdicts:
                roster.emit_once("repaired", step, [rank])
        self._agreed_at = step
        return found

    def note_agreement(self, step: int) -> None:
        """In place of `verify`, where the ranks have found all their weights to be the same."""
        self.by_script, self._agreed_at = [], step

    def follow(self, leaders: Flags) -> int:
        """Give all ranks the weights that most of `leaders` hold, and blame nobody. Returns one of those."""
        tensors = self.parameters(everything=True)
        source = compare(self._exchange, self.digests, tensors, leaders, 1, repair=True).source
        if len(behind := np.flatnonzero(~leaders)):
            copy_optimizer_state(self._exchange, self._optimizers, source, behind.tolist())
        return source

    def vouch(self, engine: Engine, buffers: Mapping[str, torch.Tensor], state: Any) -> str:
        found = self.verify(engine, engine.steps, buffers)
        if found.disputed:
            raise QuorumError(
                f"No majority of the ranks holds the same {listed(list(map(repr, found.disputed)), 3)}, so "
                "there is nothing to vouch for. Go back to an earlier checkpoint."
            )
        names = [name for name in (*self.parameters(), *buffers) if name not in found.by_script]
        right = state is None or _digest_of(state, names) == found.digest
        answers = self._exchange.all_gather_bytes(bytes([right]))
        if wrong := [rank for rank, answer in enumerate(answers) if not answer[0]]:
            raise ArtefactError(
                f"The weights given on rank {engine.roster.format_names(wrong)} are not those that the "
                "majority holds. Pass the model's state_dict, and save it again, from another rank if need "
                "be."
            )
        return found.digest.hex()

    def _trained(self) -> set[str]:
        """The parameters that have had a gradient on any rank, or before the first step, that may get one."""
        mine = bytes(position in self.reached for position in range(len(self._reduced)))
        reached = [any(flags) for flags in zip(*self._exchange.all_gather_bytes(mine), strict=True)]
        return {name for name, flag in zip(self._reduced, reached, strict=True) if flag or not any(reached)}

    def parameters(self, everything: bool = False) -> dict[str, torch.Tensor]:
        left_out = self._ignored if everything else self.unchecked
        named = self._module.named_parameters()
        return {name: value for name, value in named if name not in left_out and is_plain(value)}


def _digest_of(state: Any, names: Sequence[str]) -> bytes | None:
    if not isinstance(state, Mapping):
        return None
    # A wrapper's state_dict has its own prefix on every key.
    for _ in range(len(_WRAPPERS) + 1):
        if all(is_plain(state.get(name)) for name in names):
            return combined_digest({name: tensor_digest(state[name]) for name in names})
        prefix = next(
            (prefix for prefix in _WRAPPERS if all(str(key).startswith(prefix) for key in state)), ""
        )
        state = {str(key).removeprefix(prefix): value for key, value in state.items()}
    return None
