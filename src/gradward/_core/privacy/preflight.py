"""Refuses whatever would let a sample show other than through its clipped gradient."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from gradward._base.errors import ConfigError
from gradward._base.text import listed
from gradward._base.torch_compat import is_active_dropout, is_batch_norm, step_pre_hooks, tensors_in
from gradward._core.privacy import per_sample
from gradward._core.privacy.per_sample import LayerCall
from gradward._core.privacy.registry import OPACUS_REFUSAL, is_from_opacus, is_hooked_by_opacus, is_private

_DEPTH = 16  # Frames between a hook and the scaler's step.
_MIXING_TOLERANCE = 1e-3
_FIX = "opacus.validators.ModuleValidator.fix(model) returns a model without them"


def problems(module: object, optimizer: object) -> Iterator[str]:
    """A message for each reason why this model and optimizer cannot be made private."""
    if not isinstance(module, nn.Module):
        yield f"The first argument must be a torch.nn.Module, not {type(module).__name__}."
    elif not isinstance(optimizer, torch.optim.Optimizer):
        yield f"The second argument must be the torch optimizer, not {type(optimizer).__name__}."
    elif is_from_opacus(optimizer) or is_hooked_by_opacus(module):
        yield OPACUS_REFUSAL
    elif is_private(module):
        yield "This model is private already. Call make_private() once, and keep the loader that it returns."
    else:
        yield from _optimizer_problems(module, optimizer)
        yield from _parameter_problems(module)
        yield from [*_layer_problems(module)] or _rerun_problems(module)


def _optimizer_problems(module: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[str]:
    ours = set(map(id, module.parameters()))
    held = (each for group in optimizer.param_groups for each in group["params"])
    if strays := sum(each.requires_grad and id(each) not in ours for each in held):
        yield f"The optimizer trains {strays} parameters that are not in the model. Put all in one module."
    hooks = step_pre_hooks(optimizer)
    if any(str(getattr(hook, "__module__", "")).startswith("gradward.") for hook in hooks):
        yield "Call make_private() before protect() or connect(), which must know what to keep back."


def _parameter_problems(module: nn.Module) -> Iterator[str]:
    trained = [each for each in module.parameters() if each.requires_grad]
    if not trained:
        yield "The model has no parameter that requires a gradient, so nothing would train."
    elif any(type(each) is not nn.Parameter or each.is_meta or each.is_complex() for each in trained):
        yield (
            "Each sample's whole gradient must be clipped in one place, so the parameters must be plain and "
            "real: not sharded as by FSDP2, quantised or lazy. Use DDP or the server."
        )
    elif len({each.device for each in trained}) > 1:
        yield "The model spans several devices. Give each worker one device."
    if any(each.grad is not None for each in trained):
        yield "The model holds gradients without noise, which the next step would send. Call zero_grad()."


def _layer_problems(module: nn.Module) -> Iterator[str]:
    mixing, tables, others = [], [], []
    for name, layer in module.named_modules():
        shown = f"{name!r} ({type(layer).__name__})"
        if is_batch_norm(layer) or getattr(layer, "track_running_stats", False):
            mixing.append(shown)
        elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            odd = layer.sparse or layer.scale_grad_by_freq or isinstance(layer, nn.EmbeddingBag)
            tables += [shown] * (layer.max_norm is not None or (odd and layer.weight.requires_grad))
        elif type(layer) in ModuleValidator.VALIDATORS and any(p.requires_grad for p in layer.parameters()):
            others += [shown] * bool(ModuleValidator.VALIDATORS[type(layer)](layer))
    if mixing:
        yield f"Statistics of the batch mix samples, and leave without noise: {listed(mixing)}. {_FIX}."
    if tables:
        yield f"Use nn.Embedding, without max_norm, sparse and scale_grad_by_freq, for {listed(tables)}."
    if others:
        yield f"Opacus has no gradients by sample for {listed(others)}. {_FIX}."


def _rerun_problems(module: nn.Module) -> Iterator[str]:
    for layer in per_sample.layers_of(module):
        drops = map(is_active_dropout, layer.module.modules())
        if isinstance(layer.module, nn.RNNBase | nn.RNNCellBase):
            yield f"{layer.shown} has no gradients by sample. Use DPRNN, DPGRU or DPLSTM, from opacus.layers."
        elif layer.is_rerun and (any(drops) or [*layer.module.buffers()]):
            own = listed([repr(name) for name, _ in layer.module.named_parameters(recurse=False)])
            yield (
                f"{layer.shown} holds {own} itself, so it must be rerun for each sample, which its dropout "
                f"or its buffers forbid. {per_sample.ADVICE_TO_MOVE}."
            )


def require_same_parameters(module: nn.Module, known: Mapping[str, Tensor]) -> None:
    named = module.named_parameters()
    if new := [repr(name) for name, each in named if each.requires_grad and known.get(name) is not each]:
        raise ConfigError(
            f"{listed(new)} would get gradients without noise. Unfreeze and add layers before "
            "make_private(), and do not shard the model."
        )


def require_same_buffers(module: nn.Module, before: Mapping[str, Tensor]) -> None:
    """A changed buffer is put back first, so that a caller who goes on has nothing to send."""
    changed = [name for name, now in module.named_buffers() if not _is_same(now, before.get(name))]
    for name in changed:
        path, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(path), leaf, before.get(name))
    if changed:
        raise ConfigError(
            f"The forward pass changed the buffers {listed(list(map(repr, changed)))}, which would leave "
            "this worker without noise. Make them constant, or plain attributes."
        )


def _is_same(now: Tensor, before: Tensor | None) -> bool:
    if before is None or (now.shape, now.dtype, now.device) != (before.shape, before.dtype, before.device):
        return False
    return torch.equal(now, before) or bool(((now == before) | (now.isnan() & before.isnan())).all())


def require_no_scaler(*_: Any) -> None:
    """An optimizer hook that refuses a step made through an enabled GradScaler."""
    frame = inspect.currentframe()
    for _depth in range(_DEPTH):
        if frame is None:
            return
        if frame.f_globals.get("__name__") == GradScaler.__module__ and frame.f_locals["self"].is_enabled():
            raise ConfigError(
                "A GradScaler cannot go with make_private(): it would unscale gradients that were clipped "
                "while scaled. Use bfloat16 or float32, without a scaler."
            )
        frame = frame.f_back


def require_separate_samples(output: object, barrier: Tensor, calls: list[LayerCall], size: int) -> None:
    """Refuses a model that mixes the samples of a batch, where clipping by sample would bound nothing.

    One value of the output belongs to one sample. Followed backward, it must reach the same single sample in
    every layer. This sees nothing before the first trained layer, nor the loss. It costs a backward pass that
    stops at `barrier`, and so reaches no parameter.
    """
    tensors = (each for each in tensors_in(output) if each.requires_grad)
    if (values := next((each for each in tensors if len(each.shape) and len(each) == size), None)) is None:
        return
    chosen = values.flatten()[values.detach().flatten().real.nan_to_num(0, 0, 0).abs().argmax()]
    with contextlib.suppress(RuntimeError):  # Some graphs allow no such pass, as a reentrant checkpoint's.
        torch.autograd.grad(chosen, barrier, retain_graph=True, allow_unused=True)
    reached = []
    for call in reversed(calls):
        backprop, call.backprop = call.backprop, None
        if backprop is not None and backprop.shape[:1] == (size,):
            reached.append((call.layer.name, backprop.reshape(size, -1).float().nan_to_num(0, 0, 0)))
    own = None
    for name, rows in reached:
        lengths = rows.norm(dim=1)
        if not (longest := float(lengths.max())):
            continue
        own = int(lengths.argmax()) if own is None else own
        lengths[own] = 0
        if lengths.norm() > _MIXING_TOLERANCE * longest:
            raise ConfigError(
                f"After layer {name!r} the model mixes or reorders the samples of a batch, so one sample "
                "could show through the others' gradients. Use no statistic of the batch, sort it before the "
                "model if at all, and keep the batch as the first dimension."
            )
