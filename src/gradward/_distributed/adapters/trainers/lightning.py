"""Lightning, under both of its names."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradward._base.errors import ConfigError
from gradward._base.fsdp_compat import is_fsdp2
from gradward._distributed.adapters.base import Adapter
from gradward._distributed.adapters.trainers import preflight, saved
from gradward._distributed.adapters.trainers.callbacks import PicklableCallback, blank_callback, intercept
from gradward._distributed.adapters.trainers.mode import TrainerMode, unbound
from gradward._distributed.job_guard import JobGuard
from gradward._distributed.options import JobOptions, is_off

CALLBACK_HOMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
# At the top of a checkpoint. Among the callbacks' states, it would draw a warning where gradward is absent.
KEY = "gradward"
_STRATEGIES = {
    "DeepSpeedStrategy": "DeepSpeed is not covered under Lightning. Use DDP, or ModelParallelStrategy.",
    "MegatronStrategy": preflight.MEGATRON,
    "NLPDDPStrategy": preflight.MEGATRON,
    "FSDPStrategy": "The first FSDP is not covered under Lightning. Use FSDP2, by ModelParallelStrategy.",
    "XLAStrategy": "XLA reduces gradients by itself, and has no hook. Use DDP or FSDP2.",
}


def protect(trainer: Any, optimizers: list[Any], options: JobOptions, package: str) -> JobGuard[TrainerMode]:
    protected = any(isinstance(each, _Callback) for each in trainer.callbacks)
    problems = [*preflight.call_problems(optimizers, protected), *_problems(trainer)]
    preflight.refuse(problems, options, trainer.world_size)

    mode = TrainerMode(options, trainer.world_size)
    callback = blank_callback(_Callback, CALLBACK_HOMES[package], "Callback")
    callback.trainer, callback.mode = trainer, mode
    # First, so that other callbacks find the guard at work. Lightning needs its checkpointers last.
    trainer.callbacks.insert(0, callback)
    intercept(trainer.strategy, "training_step", callback.before_step)
    intercept(trainer, "save_checkpoint", callback.save)
    if hasattr(launcher := trainer.strategy.launcher, "get_extra_results"):
        intercept(launcher, "get_extra_results", callback.send_to_parent)
        intercept(launcher, "update_main_process_results", callback.receive)
    return JobGuard(mode, Adapter())


def _problems(trainer: Any) -> Iterator[str]:
    strategy = trainer.strategy
    kinds = {kind.__name__ for kind in type(strategy).__mro__}
    yield from (problem for kind, problem in _STRATEGIES.items() if kind in kinds)
    if any(getattr(strategy, name, None) is not None for name in ("_ddp_comm_hook", "_ddp_comm_state")):
        yield "The strategy has a ddp_comm_hook or its state, and DDP allows one hook. Leave it out."
    yield from preflight.apart_problems(trainer.world_size, "Set the Trainer's devices and num_nodes.")


def _wrapped(model: nn.Module) -> nn.Module:
    """DDP's wrapper, or the part of a LightningModule that `configure_model` has sharded."""
    if isinstance(model, DistributedDataParallel):
        return model
    roots = list(dict.fromkeys(_sharded_roots(model)))
    if len(roots) > 1 and not is_off():
        raise ConfigError(
            f"{len(roots)} parts of the model are sharded apart, and a guard judges one. Put them in one "
            "module that training_step calls, and apply fully_shard() to that too."
        )
    return roots[0] if roots else model


def _sharded_roots(module: nn.Module) -> Iterator[nn.Module]:
    if is_fsdp2(module):
        yield module
    else:
        for child in module.children():
            yield from _sharded_roots(child)


class _Callback(PicklableCallback):
    """Protects the model once the trainer has wrapped it, and keeps the guard's state in checkpoints."""

    trainer: Any
    mode: TrainerMode
    fitting = False
    resumable = False  # Whether the checkpoint under way has more than the weights.
    steps_before = 0  # The trainer's count of optimizer steps, when the batch began.

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self.fitting = stage == "fit"

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self.fitting = False

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._bind(trainer)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY], self.resumable = self.mode.for_checkpoint(), True

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self.fitting:  # Testing the best checkpoint must not undo the verdicts since.
            self.mode.resume(checkpoint.get(KEY))
            if trainer.is_global_zero and checkpoint.get(KEY):
                self.mode.note_saved(trainer.ckpt_path)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self.steps_before = trainer.global_step

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        self.mode.note_loss(outputs)
        # `module.log_dict` would copy each number to the device and back. This also knows the loggers' step.
        connector = trainer._logger_connector  # noqa: SLF001
        if trainer.loggers and trainer.global_step > self.steps_before and connector.should_update_logs:
            connector.log_metrics(self.mode.metrics())

    def save(self, stock: Callable[..., None], filepath: Any, *arguments: Any, **keywords: Any) -> None:
        self.resumable = False
        stock(filepath, *arguments, **keywords)
        if self.mode.options.restart and not self.resumable:  # The job must not end at this one.
            return
        kinds = {kind.__name__ for kind in type(self.trainer.strategy.checkpoint_io).__mro__}
        if (
            self.fitting and self.trainer.is_global_zero and "AsyncCheckpointIO" not in kinds
        ):  # That one is not done.
            self.mode.note_saved(filepath)

    def before_step(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Runs even if the callback does not: the Tuner hides all callbacks from its trial steps."""
        if self.fitting:
            self._bind(self.trainer)
        elif not is_off():
            raise unbound()
        self.mode.note_batch([*arguments, *keywords.values()])
        return stock(*arguments, **keywords)

    def send_to_parent(self, stock: Callable[[Any], dict[str, Any]], trainer: Any) -> dict[str, Any]:
        # The parent reads its pipe only after the ranks have ended, so more than a path could block for ever.
        path = Path(tempfile.mkdtemp()) / "guard.pt"
        saved.write(path, {"state": self.mode.for_checkpoint(), "summary": dict(self.mode.summary())})
        return {**stock(trainer), KEY: str(path)}

    def receive(self, stock: Callable[[Any, dict[str, Any]], None], trainer: Any, extra: Any) -> None:
        path = Path(extra[KEY])
        self.mode.take_over(**saved.read(path))
        shutil.rmtree(path.parent)
        stock(trainer, extra)

    def _bind(self, trainer: Any) -> None:
        self.mode.bind(_wrapped(trainer.strategy.model), trainer.optimizers, alone=trainer.world_size == 1)
