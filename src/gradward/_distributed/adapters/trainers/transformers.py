"""The Trainer of Hugging Face Transformers, and its subclasses."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gradward._distributed import Request
from gradward._distributed.adapters.trainers import accelerate, preflight, saved
from gradward._distributed.adapters.trainers.attaching import Hooks, blank_callback, intercept
from gradward._distributed.adapters.trainers.guard import TrainerGuard, unbound

FILE = "gradward.pt"


def protect(trainer: Any, optimizer: Any, request: Request) -> TrainerGuard:
    protected = any(isinstance(each, _Hooks) for each in trainer.callback_handler.callbacks)
    problems = [*preflight.call_problems(optimizer, protected), *dict.fromkeys(_problems(trainer))]
    preflight.refuse(problems, request, trainer.args.world_size)

    guard = TrainerGuard(request, trainer.args.world_size)
    callback = blank_callback(_Hooks, "transformers", "TrainerCallback")
    callback.trainer, callback.guard = trainer, guard
    trainer.callback_handler.callbacks.insert(0, callback)  # So that the others find the guard at work.
    intercept(trainer, "training_step", callback.before_step)
    # Callbacks are not told which checkpoint is resumed, and hear of a save only once older ones are gone.
    intercept(trainer, "_save_optimizer_and_scheduler", callback.save)
    intercept(trainer, "_load_optimizer_and_scheduler", callback.load)
    return guard


def _problems(trainer: Any) -> Iterator[str]:
    arguments = trainer.args
    if arguments.deepspeed:
        yield preflight.DEEPSPEED
    if (getattr(arguments, "fsdp_plugin_args", None) or {}).get("fsdp_version") == 1:
        yield preflight.FIRST_FSDP
    yield from accelerate.problems(trainer.accelerator.state)
    yield from preflight.apart_problems(arguments.world_size, "On CPUs, use TrainingArguments(use_cpu=True).")


def _unwrapped_problems(trainer: Any) -> Iterator[str]:
    """Accelerate never wraps a model that it has already prepared for evaluation."""
    bare = trainer.model_wrapped is trainer.model and not hasattr(trainer.model, "_get_fsdp_state")
    if bare and trainer.args.world_size > 1:
        yield (
            "The Trainer has not wrapped the model in DDP, so each rank would train alone. It does that "
            "after evaluate() or predict() has run before train(). Use eval_on_start=True instead."
        )


class _Hooks(Hooks):
    trainer: Any
    guard: TrainerGuard
    saving: str | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if problems := list(_unwrapped_problems(self.trainer)):
            preflight.refuse(problems, self.guard._request, self.trainer.args.world_size)
        self._bind()

    def before_step(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Runs even if the callback has been removed."""
        if self.guard._covers(self.trainer.model_wrapped):
            self._bind()
        elif not preflight.is_off():
            raise unbound()
        loss = stock(*arguments, **keywords)
        self.guard._note_loss(loss)
        return loss

    def save(self, stock: Callable[[str], None], output_dir: str) -> None:
        stock(output_dir)
        self.saving = output_dir
        if self.trainer.args.should_save:
            saved.write(Path(output_dir) / FILE, self.guard._for_checkpoint())

    def on_save(self, *_: Any, **__: Any) -> None:
        if self.guard._tracked:  # Every rank adds a file, and the digest has to cover them all.
            self.trainer.accelerator.wait_for_everyone()
        if self.saving is not None and self.trainer.args.should_save:
            self.guard._note_saved(self.saving)
        self.saving = None

    def load(self, stock: Callable[[str | None], None], checkpoint: str | None) -> None:
        stock(checkpoint)
        if checkpoint is not None:
            path = Path(checkpoint) / FILE
            self.guard._resume(saved.read(path) if path.exists() else None)
            if path.exists() and self.trainer.args.should_save:
                self.guard._note_saved(checkpoint)

    def _bind(self) -> None:
        trainer = self.trainer
        self.guard._bind(trainer.model_wrapped, [trainer.optimizer], alone=trainer.args.world_size == 1)
