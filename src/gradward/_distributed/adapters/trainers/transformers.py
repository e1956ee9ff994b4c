"""The Trainer of Hugging Face Transformers, and its subclasses."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gradward._base.fsdp_compat import is_fsdp2
from gradward._distributed.adapters.base import Adapter
from gradward._distributed.adapters.first_fsdp import FirstFSDPAdapter
from gradward._distributed.adapters.trainers import accelerate, preflight, saved
from gradward._distributed.adapters.trainers.callbacks import PicklableCallback, blank_callback, intercept
from gradward._distributed.adapters.trainers.mode import TrainerMode, unbound
from gradward._distributed.job_guard import JobGuard
from gradward._distributed.options import JobOptions, is_off

FILE = "gradward.pt"


def protect(trainer: Any, optimizers: list[Any], options: JobOptions) -> JobGuard[TrainerMode]:
    protected = any(isinstance(each, _Callback) for each in trainer.callback_handler.callbacks)
    problems = [*preflight.call_problems(optimizers, protected), *dict.fromkeys(_problems(trainer))]
    preflight.refuse(problems, options, trainer.args.world_size)

    mode = TrainerMode(options, trainer.args.world_size)
    callback = blank_callback(_Callback, "transformers", "TrainerCallback")
    callback.trainer, callback.mode = trainer, mode
    trainer.callback_handler.callbacks.insert(0, callback)  # So that the others find the guard at work.
    intercept(trainer, "training_step", callback.before_step)
    # Callbacks are not told which checkpoint is resumed, and hear of a save only once older ones are gone.
    intercept(trainer, "_save_optimizer_and_scheduler", callback.save)
    intercept(trainer, "_load_optimizer_and_scheduler", callback.load)
    # Not `on_log`, which runs after the history is written, and after any callback that is ahead of this one.
    intercept(trainer, "log", callback.log)
    return JobGuard(mode, Adapter())


def _problems(trainer: Any) -> Iterator[str]:
    arguments = trainer.args
    yield from accelerate.problems(trainer.accelerator.state)
    yield from preflight.apart_problems(arguments.world_size, "On CPUs, use TrainingArguments(use_cpu=True).")


def _unwrapped_problems(trainer: Any) -> Iterator[str]:
    """Accelerate never wraps a model that it has already prepared for evaluation."""
    is_sharded = is_fsdp2(trainer.model) or FirstFSDPAdapter.accepts(trainer.model)
    bare = trainer.model_wrapped is trainer.model and not is_sharded
    if bare and trainer.args.world_size > 1:
        yield (
            "The Trainer has not wrapped the model in DDP, so each rank would train alone. It does that "
            "after evaluate() or predict() has run before train(). Use eval_on_start=True instead."
        )


class _Callback(PicklableCallback):
    """Protects the model once the trainer has wrapped it, and keeps the guard's state in checkpoints."""

    trainer: Any
    mode: TrainerMode
    saving: str | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if problems := list(_unwrapped_problems(self.trainer)):
            preflight.refuse(problems, self.mode.options, self.trainer.args.world_size)
        self._bind()

    def before_step(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Runs even if the callback has been removed."""
        if self.mode.covers(self.trainer.model_wrapped):
            self._bind()
        elif not is_off():
            raise unbound()
        self.mode.note_batch([*arguments, *keywords.values()])
        loss = stock(*arguments, **keywords)
        self.mode.note_loss(loss)
        return loss

    def log(self, stock: Callable[..., None], logs: dict[str, float], *more: Any, **keywords: Any) -> None:
        if "loss" in logs:  # The others are the results of `evaluate()` and `train()`, which the script gets.
            logs.update(self.mode.metrics())
        stock(logs, *more, **keywords)

    def save(self, stock: Callable[[str], None], output_dir: str) -> None:
        stock(output_dir)
        self.saving = output_dir
        if self.trainer.args.should_save:
            saved.write(Path(output_dir) / FILE, self.mode.for_checkpoint())

    def on_save(self, *_: Any, **__: Any) -> None:
        if self.mode.tracked:  # Every rank adds a file, and the digest has to cover them all.
            self.trainer.accelerator.wait_for_everyone()
        if self.saving is not None and self.trainer.args.should_save:
            self.mode.note_saved(self.saving)
        self.saving = None

    def load(self, stock: Callable[[str | None], None], checkpoint: str | None) -> None:
        stock(checkpoint)
        if checkpoint is not None:
            path = Path(checkpoint) / FILE
            self.mode.resume(saved.read(path) if path.exists() else None)
            if path.exists() and self.trainer.args.should_save:
                self.mode.note_saved(checkpoint)

    def _bind(self) -> None:
        trainer = self.trainer
        self.mode.bind(trainer.model_wrapped, [trainer.optimizer], alone=trainer.args.world_size == 1)
