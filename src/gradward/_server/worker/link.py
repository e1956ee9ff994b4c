"""Turns an ordinary training loop into a worker, through its optimizer's hooks."""

import atexit
import functools
import inspect
import os
import traceback
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch

from gradward._base.errors import ConfigError, RefusedError
from gradward._base.events import OnceLogger
from gradward._base.options import is_number
from gradward._base.torch_compat import check_torch, write_count
from gradward._core import LOSS, LOSS_COUNT, ForwardSeeder, Readings, account_of, as_floats, token_count
from gradward._server.attestation.policy import attester_for
from gradward._server.protocol.job_spec import check_group_size
from gradward._server.protocol.privacy_claims import PRIVACY_RESET
from gradward._server.protocol.schema import ModelSchema
from gradward._server.secure_aggregation.masker import Masker
from gradward._server.worker.client import Client
from gradward._server.worker.session import Session

_LONGEST_TIMEOUT = 1e8

_CONNECTED: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def connect(
    address: str,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    credentials: str | os.PathLike[str],
    timeout: float = 3600.0,
    code: str | os.PathLike[str] | None = None,
    tpm: str | None = None,
    secure_groups: int | None = None,
) -> "Link":
    """Join the job at `address`. From now on `optimizer.step()` sends the gradient and loads the next model.

    It returns once `model` holds the server's weights. `credentials` is this worker's folder from
    `gradward ca`. `timeout` is the most seconds that one exchange waits, for a server that is down too.
    If the job asks for attestation, `code` is what to measure and `tpm` says where the TPM is. With
    `secure_groups`, the gradient leaves only under masks, in a group of at least that many workers.
    """
    check_torch()
    schema = ModelSchema.of(model)
    account = account_of(model, optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    if optimizer in _CONNECTED:
        raise ConfigError("This optimizer is connected already. Close the first link before making another.")
    trained = set(map(id, schema.tensors("trained")))
    held = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
    if foreign := sum(id(weight) not in trained for weight in held):
        raise ConfigError(
            f"The optimizer trains {foreign} parameters that are not in the model, so the server would never "
            "see them. Put them all in one module."
        )
    if not (is_number(timeout) and timeout > 0):
        raise ConfigError(f"timeout is in seconds, above 0, not {timeout!r}.")
    masker = Masker(
        schema, None if secure_groups is None else check_group_size(secure_groups, "secure_groups")
    )
    client, seconds = Client(address, credentials, "worker"), min(float(timeout), _LONGEST_TIMEOUT)
    measured = None if code is None else Path(code)
    attester = functools.cache(
        functools.partial(attester_for, code=measured, tpm=tpm, channel=client.bound_session)
    )
    session = Session(client, schema, masker, seconds, account, attester)
    try:
        session.exchange(None)
    except BaseException as error:
        client.close()
        if account and isinstance(error, RefusedError) and error.reason == PRIVACY_RESET:
            raise RefusedError(f"{error} {account.how_to_rebuild}", error.reason) from None
        raise
    return Link(session, schema, optimizer)


class Link:
    """A worker's connection to a job. It is closed at the end of the process, or of a `with` block."""

    def __init__(self, session: Session, schema: ModelSchema, optimizer: torch.optim.Optimizer) -> None:
        self._session, self._schema, self._optimizer = session, schema, optimizer
        self._weights = schema.tensors("trained")
        self._trained = set(map(id, self._weights))
        self._readings, self._seeding = Readings(), ReplaySeeding(schema.model, self._weights)
        self._start: list[torch.Tensor] = []  # The weights that the local steps began from.
        self._taken = 0
        self._left, self._warn_once = False, OnceLogger()
        self._hooks = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]
        _CONNECTED.add(optimizer)
        atexit.register(self.close)
        self._begin_step()

    @property
    def step(self) -> int:
        """The job's step that the model is at. It goes back if the server resumes from a checkpoint."""
        return self._session.position.step

    @property
    def finished(self) -> bool:
        """The job has made all its steps, and the model is the final one."""
        return self._session.position.finished

    def observe(self, loss: Any = None, *, tokens: Any = None) -> None:
        """Have the loss go with the next exchange, so that the server can watch it.

        `tokens` is accepted as under `protect`, and has no effect: a server gives no weight for a claim.
        """
        if tokens is not None:
            token_count(tokens)
            if loss is None:
                return
        if (account := self._session.account) is None:
            self._readings.add(loss, None, None, False)
        else:  # A private worker's loss has no noise.
            account.withhold_loss()

    def close(self) -> None:
        """Leave the job, so that no step waits for this worker. The optimizer is an ordinary one again."""
        for hook in self._hooks:
            hook.remove()
        if self._hooks:
            self._hooks = []
            _CONNECTED.discard(self._optimizer)
            atexit.unregister(self.close)
        self._leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _before(self, optimizer: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if _is_nested(optimizer):
            return None
        self._refuse_new_parameters()
        if not self.finished and self._session.position.local_steps > 1:
            if not self._taken:
                self._start = [
                    weight.detach().to("cpu", self._schema.dtype, copy=True) for weight in self._weights
                ]
            return None
        changed = None
        if (closure := keywords.get("closure") or (args[1] if len(args) > 1 else None)) is not None:
            with torch.enable_grad():
                loss = closure()
            changed = args[:1], keywords | {"closure": lambda: loss}
        try:
            if self.finished:
                self._warn_once(
                    "finished",
                    f"The job finished at step {self.step}, so further steps change nothing. End the loop "
                    "when link.finished is true.",
                )
            elif not getattr(optimizer, "found_inf", None):  # A fused optimizer is left to skip by itself.
                self._exchange(
                    [self._gradient(w, getattr(optimizer, "grad_scale", None)) for w in self._weights]
                )
        finally:
            for weight in self._weights:
                weight.grad = None  # Which makes the optimizer's own step do nothing.
        return changed

    def _refuse_new_parameters(self) -> None:
        held = (weight for group in self._optimizer.param_groups for weight in group["params"])
        if any(weight.grad is not None and id(weight) not in self._trained for weight in held):
            raise ConfigError(
                "A parameter has been unfrozen or added since connect(), and the server does not train it. "
                "Make it trainable from the start, in the server's model too."
            )

    def _after(self, optimizer: Any, *_: object) -> None:
        if not self._start or _is_nested(optimizer):
            return
        self._taken += 1
        if self._taken >= self._session.position.local_steps:
            tensors, self._start, self._taken = self._start, [], 0
            self._exchange(
                [start.sub_(w.detach().cpu()) for start, w in zip(tensors, self._weights, strict=True)]
            )

    def _gradient(self, weight: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
        if weight.grad is None:
            return torch.zeros((), dtype=self._schema.dtype, device="cpu").expand(weight.shape)
        gradient = weight.grad.to_dense().to(self._schema.dtype)
        return gradient if scale is None else gradient / scale.to(gradient.device).reshape(())

    def _exchange(self, tensors: list[torch.Tensor]) -> None:
        line = as_floats(self._readings.take())
        loss = float(line[LOSS] / line[LOSS_COUNT]) if line[LOSS_COUNT] else None
        self._session.exchange([*tensors, *self._schema.tensors("buffer")], loss)
        self._begin_step()

    def _begin_step(self) -> None:
        # Dropout that the server can predict would tell it about a private worker's batch.
        self._seeding.start(None if self._session.account else self._session.position.seed)
        if self.finished:
            self._leave()

    def _leave(self) -> None:
        if not self._left:
            self._left = True
            self._seeding.remove()
            self._session.leave()


def _is_nested(optimizer: object) -> bool:
    """Whether the calling hook runs inside a subclass's `super().step()`.

    This reads the stack, since a depth counter would go wrong when a step raises.
    """
    # The first two frames are this function's and the hook's.
    wrapper, *outer = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][2:]
    return any(each.f_code is wrapper.f_code and each.f_locals.get("self") is optimizer for each in outer)


class ReplaySeeding:
    """Gives a worker's forward passes the random numbers that the server will replay them with."""

    def __init__(self, model: torch.nn.Module, weights: Sequence[torch.Tensor]) -> None:
        self._weights, self._seeder = weights, ForwardSeeder(weights[0].device)
        self._versions: dict[int, int] = {}  # Of the gradients, as the latest backward pass left them.
        self._model, self.handles = model, list[torch.utils.hooks.RemovableHandle]()

    def start(self, seed: int | None) -> None:
        """With each new model. A job without audits sends no seed, and gets no hooks."""
        if seed is None:
            return self.remove()
        if not self.handles:
            self.handles = self._seeder.attach(self._model, self._before)
            self.handles += [each.register_post_accumulate_grad_hook(self._note) for each in self._weights]
        self._versions.clear()
        return self._seeder.start(seed)

    def remove(self) -> None:
        while self.handles:
            self.handles.pop().remove()

    def _note(self, weight: torch.Tensor) -> None:
        if weight.grad is not None:
            self._versions[id(weight)] = write_count(weight.grad)

    def _before(self) -> None:
        """A step that is begun anew, as after a GradScaler has skipped it, gets the same numbers again."""
        if versions := self._versions:
            self._versions = {}
            gradients = {id(each): each.grad for each in self._weights if each.grad is not None}
            size = float(sum(each.norm().double() for each in gradients.values()))
            # A micro-batch's gradient may be zero by itself, as when all of its labels are masked.
            untouched = all(
                key in gradients and write_count(gradients[key]) == at for key, at in versions.items()
            )
            if not size < torch.inf or not (size or untouched):
                self._seeder.passes = 0
