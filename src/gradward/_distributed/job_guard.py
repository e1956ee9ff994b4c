"""What `protect` returns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from gradward._base.events import Verdict, Worker
from gradward._core import Guard, PathLike, Summary
from gradward._distributed.adapters.base import Adapter


class Mode(Protocol):
    """What `JobGuard` needs of a mode: a `JobMode`, or the `TrainerMode` that waits for one."""

    @property
    def guard(self) -> Guard: ...
    def summary(self) -> Summary: ...
    def observe(self, loss: Any, metric: Any, chance: Any, lower_is_better: Any) -> None: ...
    def note_tokens(self, tokens: Any) -> None: ...
    def pardon(self, worker: Worker) -> None: ...
    def note_file(self, kind: str, path: PathLike) -> None: ...
    def vouch(self, state_dict: Mapping[str, Any] | None) -> str: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...
    def close(self) -> None: ...


SomeMode = TypeVar("SomeMode", bound=Mode)


class JobGuard(Generic[SomeMode]):
    """The protection of one training job, whose workers are its ranks.

    It is made of three parts. The adapter hooks into the framework. The mode measures the gradients and
    delivers the update. The mode's `Guard` holds the evidence and decides each step.
    """

    def __init__(self, mode: SomeMode, adapter: Adapter) -> None:
        self.mode, self.adapter = mode, adapter

    def __repr__(self) -> str:
        return repr(self.mode)

    @property
    def named(self) -> dict[Worker, Verdict]:
        """The ranks found bad, each with the evidence. In a tree, also whole groups, such as `host b`."""
        return self.mode.guard.named

    def summary(self) -> Summary:
        """Whether the job is protected, and what is not covered: a dict that prints as text."""
        return self.mode.summary()

    def metrics(self) -> dict[str, float]:
        """The counts so far and the latest step's figures, as a flat dict for `wandb.log` or MLflow.

        It waits for no other rank and no device, so one rank may call it alone. A trainer logs it for you.
        """
        guard = self.mode.guard
        return guard.monitor.metrics(guard.engine, self.summary())

    def observe(
        self,
        loss: Any = None,
        metric: Any = None,
        *,
        tokens: Any = None,
        chance: float | None = None,
        lower_is_better: bool = False,
    ) -> None:
        """Watch this rank's training loss, or a validation metric. `chance` is what guessing would score.

        It waits for no other rank and no device. The median over the ranks is judged at the next step.
        `tokens` is how much data is behind this rank's gradient. Give it before the backward pass.
        """
        if loss is not None or metric is not None or tokens is None:
            self.mode.observe(loss, metric, chance, lower_is_better)
        if tokens is not None:
            self.mode.note_tokens(tokens)

    def pardon(self, worker: Worker) -> None:
        """Let a named rank back in, with a clean record. Call it on all ranks at once."""
        self.mode.pardon(worker)

    def note_checkpoint(self, path: PathLike) -> None:
        """Say that this file or folder holds the model as it is now. The audit log gets its SHA-256.

        Call it on one rank, once the checkpoint is whole. The others learn of it at the next step. A
        trainer's own checkpoints are noted for you. With `restart=True`, that step may end the job.
        """
        self.mode.note_file("checkpoint", path)

    def note_manifest(self, path: PathLike) -> None:
        """Put the SHA-256 of the data's manifest in the audit log. Call it on one rank."""
        self.mode.note_file("manifest", path)

    def last_clean_checkpoint(self, *, margin: int = 0) -> Path | None:
        """The latest noted checkpoint that still exists and is from before any named rank was suspect.

        A small attack begins before it is suspected, so `margin` asks for one that many steps older still.
        """
        return self.mode.guard.last_clean_checkpoint(margin=margin)

    def vouch(self, state_dict: Mapping[str, Any] | None = None) -> str:
        """Make the replicas agree, and return the SHA-256 of the weights that the majority holds.

        Call it on every rank at once, just before saving. Any rank may pass a model's `state_dict`, such as
        one read back from the file. If that is not what the majority holds, all raise `ArtefactError`.
        A guard that is off, or has no process group, returns an empty string.
        """
        return self.mode.vouch(state_dict)

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything learnt so far. It holds the secret key of the sketches: store it privately."""
        return self.mode.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, under this guard's own settings. A refused state changes nothing."""
        self.mode.load_state_dict(state_dict)

    def close(self) -> None:
        """End the audit log and the listeners, as the end of the process does. The defence stays on.

        Under gossip the rank also leaves the job, and may step no more.
        """
        self.mode.close()
