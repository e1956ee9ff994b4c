"""What a job keeps in its run_dir: checkpoints, the roster, and the model.

The roster is in every checkpoint, and also in a file of its own that is written as soon as anyone is barred.
So neither a crash nor going back to an older checkpoint lets a barred worker in again.
"""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.events import Event
from gradward._base.files import digest_of
from gradward._base.signing import Signer
from gradward._server.config import Storage
from gradward._server.coordination.job import Job
from gradward._server.membership import saved_verdicts
from gradward._server.protocol.tensors import chunks
from gradward._server.runtime.signed_state import read_signed, write_signed, write_tensors
from gradward._server.training.learner import Learner

MODEL = "model.safetensors"
_ROSTER = "roster.safetensors"


class CheckpointStore:
    """Reads, writes and prunes a job's checkpoints, its roster of workers, and the exported model."""

    def __init__(self, storage: Storage, signer: Signer) -> None:
        self._storage, self._signer = storage, signer
        self._folder = checkpoints_in(storage.run_dir)
        self._access: object = None  # As the roster's file has them.
        self.saved_step: int | None = None
        self.model_file: Path | None = None  # Once this run has written it.
        self._tried_step = 0  # A full disk is tried again at the next checkpoint, not at every step.

    def load(self, learner: Learner) -> tuple[Mapping[str, Any] | None, Mapping[str, Any] | None]:
        """Put the latest checkpoint into `learner`. Returns it, and the roster."""
        roster, state, path = None, None, self._storage.run_dir / _ROSTER
        if found := self._checkpoints():
            try:
                state = read_signed(found[-1], "checkpoint", self._signer.public)
                if _name(state["guard"]["steps"]) != found[-1].name:
                    raise ArtefactError(
                        f"{found[-1]} holds step {state['guard']['steps']}, so it was renamed."
                    )
            except ArtefactError as error:
                back = f"go on from {found[-2].name}" if len(found) > 1 else "start afresh"
                raise ArtefactError(f"{error} To {back}, move it out of its folder.") from None
            if state["blueprint"].encode() != learner.schema.text:
                difference = learner.schema.difference(state["blueprint"].encode(), "the checkpoint")
                raise ConfigError(
                    f"The factory's model is not the one in {found[-1]}: {difference}. Put the model back as "
                    "it was, or choose a new run_dir."
                )
            learner.load(state["model"], state, state["guard"]["steps"])
            roster = state["roster"]
            self.saved_step = self._tried_step = state["guard"]["steps"]
        if path.exists():
            try:
                newer = read_signed(path, "roster", self._signer.public)
            except ArtefactError as error:
                raise ArtefactError(
                    f"{error} To go on with the checkpoint's roster, move it away, and then evict again "
                    "whoever was barred since."
                ) from None
            # The file is written only when a worker's access changes, so it may lack some that joined.
            joined = dict.fromkeys([*newer["seats"], *(roster["seats"] if roster else ())])
            left = set(newer["left"]) & set(
                roster["left"] if roster and not newer["ended"] else newer["left"]
            )
            roster = newer | {"seats": list(joined), "left": left}
        return state and {key: state.get(key) for key in ("guard", "progress")}, roster

    def tidy(self) -> None:
        """Remove what a killed server left half written. Call it once this process has locked run_dir."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for folder in self._folder, self._storage.run_dir:
            for partial in (*folder.glob(".*.safetensors.*.partial"), *self._folder.glob(".tmp*")):
                partial.unlink(missing_ok=True)

    def roster(self, job: Job) -> dict[str, Any]:
        named = {
            "verdicts": saved_verdicts(job.membership.guard.engine),
            "witnesses": sorted(job.next_retained()),
        }
        return {**job.members.state(), **named, "ended": job.finished}

    def is_behind(self, roster: Mapping[str, Any]) -> bool:
        """Whether the roster's file lacks a change in who is barred."""
        return _access(roster) != self._access

    def save_roster(self, roster: Mapping[str, Any]) -> None:
        write_signed(self._storage.run_dir / _ROSTER, "roster", roster, self._signer)
        self._access = _access(roster)

    def is_due(self, step: int) -> bool:
        return step // self._storage.every > self._tried_step // self._storage.every

    def save(self, job: Job, roster: Mapping[str, Any]) -> None:
        """No step may be computed meanwhile. Weights that are not finite are of no use, and are not saved."""
        learner, guard, step = job.learner, job.membership.guard, job.membership.steps
        path, self._tried_step = self._folder / _name(step), step
        if not learner.is_finite:
            return
        state = {"model": learner.schema.model.state_dict(), **learner.state(), "roster": roster}
        state |= {"blueprint": learner.schema.text.decode(), "guard": job.guard.state_dict(path)}
        write_signed(path, "checkpoint", state | {"progress": job.progress.state()}, self._signer)
        self.saved_step = step
        guard.note_checkpoint(path)
        good = job.progress.good_steps
        if step >= job.spec.steps and not job.failure:  # No gradient will show the last to be good.
            good = [each for each in good if each < step - 1]
        spared = {guard.last_clean_checkpoint(), *map(self._latest_by, good)}
        for old in self._checkpoints()[: -self._storage.keep]:
            if old not in spared:
                with contextlib.suppress(OSError):  # The new one is saved, which is what the caller asked.
                    old.unlink()

    def last_good(self, job: Job) -> Path | None:
        return self._latest_by(job.progress.good_steps[0])

    def export(self, job: Job) -> None:
        """Write the weights by themselves, and put their digest in the log."""
        path, weights = self._storage.run_dir / MODEL, job.learner.schema.model.state_dict()
        tensors = {name: _own(value) for name, value in weights.items() if isinstance(value, torch.Tensor)}
        step = job.membership.steps
        if path.is_file() and _is_another_finished_model(path, tensors):
            aside = path.replace(path.with_stem(f"model-{digest_of(path)[0][:12]}"))
            job.log.always("model_kept", f"The model of an earlier finish is kept as {str(aside)!r}.")
        finished = step >= job.spec.steps and job.failure is None
        write_tensors(path, tensors, {"step": str(step), "finished": str(finished).lower()})
        digest, size = digest_of(path)
        data = {"path": str(path), "sha256": digest, "bytes": size}
        job.membership.emit(Event("model", step, f"At step {step}, the model {str(path)!r}.", data=data))
        self.model_file = path

    def _latest_by(self, step: int) -> Path | None:
        earlier = [path for path in self._checkpoints() if int(path.stem.removeprefix("step-")) <= step]
        return earlier[-1] if earlier else None

    def _checkpoints(self) -> list[Path]:
        found = (
            path for path in self._folder.glob("step-*") if re.fullmatch(r"step-\d+\.safetensors", path.name)
        )
        return sorted(found, key=lambda path: (len(path.name), path.name))


def checkpoints_in(run_dir: Path) -> Path:
    return run_dir / "checkpoints"


def _is_another_finished_model(path: Path, tensors: Mapping[str, torch.Tensor]) -> bool:
    """A file that does not say otherwise may be one."""
    try:
        with safe_open(path, "pt") as file:
            if (file.metadata() or {}).get("finished") == "false":
                return False
            return set(file.keys()) != tensors.keys() or any(
                list(chunks([file.get_tensor(name)])) != list(chunks([tensors[name]])) for name in tensors
            )
    except SafetensorError:
        return True


def _own(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _name(step: int) -> str:
    return f"step-{step:08}.safetensors"


def _access(roster: Mapping[str, Any]) -> object:
    return [roster.get(key) for key in ("evicted", "admitted", "decoys", "verdicts", "witnesses", "privacy")]
