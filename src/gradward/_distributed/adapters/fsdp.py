"""The guard as FSDP2's reduce-scatter.

FSDP wants each unit's result at once, but a unit is not the gradient. So it gets zeros, and the update is
added to the sharded gradients at the end of the backward pass, when the evidence of all units is in.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gradward._base.errors import ConfigError, GradwardError
from gradward._core.aggregation.rows import Layout, Rows
from gradward._core.guard.engine import Engine, Outcome
from gradward._distributed.adapters.fsdp_units import Unit, states
from gradward._distributed.eager import eager
from gradward._distributed.exchange import Exchange
from gradward._distributed.hooks import MethodPatch
from gradward._distributed.job import ActiveGuard, Job
from gradward._distributed.liveness.monitor import Liveness
from gradward._distributed.modes import streaming
from gradward._distributed.weakly import weakly

# The rows of a rank's shard are as large as the whole gradient. Beyond this they are not kept.
MOST_KEPT_BYTES = 1 << 30


@dataclass(frozen=True)
class _Shard:
    """This rank's part of one parameter."""

    parameter: Any
    first: int  # Its first column in the whole gradient.
    length: int
    padded: int


@dataclass
class _Piece:
    """One call of the reduce-scatter."""

    inbox: torch.Tensor | None
    divisors: tuple[float, float, float]
    stock: torch.Tensor | None  # FSDP's own result, for the modes that must give its very bits.
    shards: list[_Shard] = field(default_factory=list)
    blocks: list[torch.Tensor] = field(default_factory=list)  # One for each shard: its rows, or their sketch.
    candidates: streaming.Candidates | None = None


class FSDPGuard(ActiveGuard):
    _topology = "fsdp"

    def __init__(self, engine: Engine, job: Job, exchange: Exchange, units: Sequence[Unit]) -> None:
        super().__init__(engine, job, exchange)
        self._units, self._pieces = units, list[_Piece]()
        self._positions = {
            id(parameter): position for position, parameter in enumerate(job.parameters.values())
        }
        self._strayed, self._shards = False, list[_Shard]()
        self._inboxes: dict[int, torch.Tensor] = {}  # Fresh memory costs more than the rule does.
        self._large = sum(parameter.nbytes for parameter in job.parameters.values()) > MOST_KEPT_BYTES
        self._stream = (
            streaming.Stream(engine.n) if self._large and streaming.can_stream(engine.settings) else None
        )
        padded = {
            id(each.sharded_param): each.padded_sharded_param_size.numel()
            for unit in units
            for each in unit.group.fsdp_params
        }
        first = 0
        for parameter in job.parameters.values():
            size, step = parameter.numel(), padded[id(parameter)]
            start = min(exchange.rank * step, size)
            self._listen(_Shard(parameter, first + start, min(step, size - start), step))
            first += size
        for unit in units:
            unit.module.set_custom_reduce_scatter(_Comm(unit.group._reduce_scatter_comm, self._reducer(unit)))
            unit.module.set_custom_all_gather(_Comm(unit.group._all_gather_comm, _watched(self._liveness)))
        self._states = states(job.module)
        for state in self._states:
            begin = functools.partial(self._begin, state)
            MethodPatch(state, "_register_root_post_backward_final_callback", begin)
            MethodPatch(state, "_root_post_backward_final_callback", self._finish)

    def vouch(self, state_dict: Mapping[str, Any] | None = None) -> str:
        raise ConfigError("Under FSDP each weight lives on one rank, so no majority can vouch for it.")

    def _gaps(self) -> list[str]:
        return [
            "Each rank's shard of the weights, and its buffers, which no other rank holds.",
            *super()._gaps(),
        ]

    def _listen(self, shard: _Shard) -> None:
        """FSDP calls these hooks in the order of its buffer, and only for the parameters that are in it."""
        parameter = shard.parameter
        if parameter.is_floating_point():
            trained = parameter.requires_grad  # It may be unfrozen later.
            parameter.requires_grad_().register_post_accumulate_grad_hook(
                weakly(self._note, len(self._shards))
            )
            self._shards.append(shard)
            parameter.requires_grad_(trained)

    def _note(self, position: int, _: torch.Tensor) -> None:
        piece = self._pieces[-1] if self._pieces else None
        if (
            piece
            and piece.inbox is not None
            and sum(each.padded for each in piece.shards) < piece.inbox.shape[1]
        ):
            piece.shards.append(self._shards[position])
        else:  # Its unit has been given another reduce-scatter since.
            self._strayed = True

    def _reducer(self, unit: Unit) -> Callable[..., None]:
        def reduce(
            stock: Callable[..., Any], output_tensor: torch.Tensor, input_tensor: torch.Tensor, **rest: Any
        ) -> None:
            settings, exchange, plain = self._engine.settings, self._exchange, None
            if not any(state._is_root for state in self._states):
                raise ConfigError("protect() was given a part of a larger FSDP2 model. Pass it the root.")
            with self._liveness.waiting():
                if self._pieces:  # At once, so that few units' whole gradients are alive.
                    self._take_in(self._pieces[-1])
                if settings.action == "watch" or settings.rule.name == "mean":
                    stock(
                        output_tensor=(plain := torch.empty_like(output_tensor)),
                        input_tensor=input_tensor,
                        **rest,
                    )
                inbox = self._inbox(len(self._pieces), input_tensor)
                # FSDP reuses the input once this stream has got past the call. Under NCCL only the stream
                # waits here, and the backward pass goes on.
                exchange.collect(input_tensor, inbox).wait()
            self._pieces.append(_Piece(inbox, unit.divisors(input_tensor.dtype), plain))
            output_tensor.zero_()

        return reduce

    def _inbox(self, position: int, gradients: torch.Tensor) -> torch.Tensor:
        kept = self._inboxes.get(position)
        if kept is None or (kept.numel(), kept.dtype) != (len(gradients), gradients.dtype):
            kept = self._exchange.inbox_for(gradients)
            if not self._large:
                self._inboxes[position] = kept
        return kept

    def _take_in(self, piece: _Piece) -> None:
        inbox, engine = piece.inbox, self._engine
        if inbox is None:
            return
        piece.inbox = None
        lengths = [shard.padded for shard in piece.shards]
        if sum(lengths) != inbox.shape[1]:
            raise ConfigError(
                "The model's parameters were replaced after protect(). Call it after loading them."
            )
        if piece.divisors[0] != 1:
            inbox.mul_(piece.divisors[0])
        parts = zip(inbox.split(lengths, 1), piece.shards, strict=True)
        piece.blocks = blocks = [block[:, : shard.length] for block, shard in parts]
        if self._stream is not None:
            piece.blocks = [self._stream.sketch(engine, block) for block in blocks]
            if engine.settings.action != "watch":
                piece.candidates = self._stream.candidates(engine, blocks)

    @eager
    def _begin(self, state: Any, stock: Callable[[], None]) -> None:
        """FSDP calls this as the backward pass reaches each unit."""
        if not state._state_ctx.post_backward_final_callback_queued:
            self._pieces, self._strayed = [], False  # Left by a pass that ended in an error.
            self._note_gradients_so_far()
        self._look_for_collectives()
        stock()

    @eager
    def _finish(self, stock: Callable[[], None]) -> None:
        try:
            stock()
            if self._pieces:
                with torch.no_grad(), self._liveness.waiting():
                    for unit in self._units:
                        unit.group._wait_for_post_backward()
                    self._take_in(self._pieces[-1])
                    self._deliver(self._pieces, self._reduce(self._pieces))
        except GradwardError as refusal:
            self._turnstile.refusal = refusal
            for shard in (shard for piece in self._pieces for shard in piece.shards):
                shard.parameter.grad._local_tensor.zero_()
            raise
        finally:
            self._turnstile.stray |= self._strayed
            self._pieces, self._strayed = [], False

    def _reduce(self, pieces: list[_Piece]) -> Outcome:
        engine = self._engine
        shards = [shard for piece in pieces for shard in piece.shards]
        if any(len(shard.parameter._post_accumulate_grad_hooks) > 1 for shard in shards):
            raise ConfigError(
                "A gradient hook on a sharded parameter would run before the update is made. Remove it."
            )
        blocks = [block for piece in pieces for block in piece.blocks]
        runs = tuple((shard.first, block.shape[1]) for shard, block in zip(shards, blocks, strict=True))
        order = [self._positions[id(shard.parameter)] for shard in shards]
        layout = Layout(runs, engine.width or 0, hashlib.sha256(repr(order).encode()).hexdigest())
        outcome = self._judge(
            Rows.of(blocks, layout, self._exchange.total), sketched=self._stream is not None
        )
        if engine.keeps_previous and outcome.update is not None:
            if engine.previous is None:
                engine.previous = outcome.update.new_zeros(layout.whole_width)
            layout.put(outcome.update / (outcome.scale or 1), engine.previous)
        return outcome

    def _deliver(self, pieces: list[_Piece], outcome: Outcome) -> None:
        update, n = outcome.update, self._engine.n
        if outcome.skip and self._engine.settings.action != "watch":
            for shard in (shard for piece in pieces for shard in piece.shards):
                shard.parameter.grad._local_tensor.fill_(torch.inf)  # What makes every rank's scaler skip.
        elif update is None:
            for piece in pieces:
                if piece.stock is not None:
                    parts = piece.stock.div_(piece.divisors[1]).split(
                        [shard.padded for shard in piece.shards]
                    )
                    _add(piece.shards, parts, 1)
        else:
            if self._stream is None:
                updates = list(
                    update.split([sum(shard.length for shard in piece.shards) for piece in pieces])
                )
            else:
                updates = self._stream.pick(
                    self._engine, outcome, [piece.candidates for piece in pieces if piece.candidates]
                )
            for piece, values in zip(pieces, updates, strict=True):
                _add(
                    piece.shards,
                    values.split([shard.length for shard in piece.shards]),
                    n / piece.divisors[2],
                )


def _add(shards: Sequence[_Shard], parts: Sequence[torch.Tensor], factor: float) -> None:
    for shard, part in zip(shards, parts, strict=True):
        gradient = shard.parameter.grad._local_tensor
        gradient.add_(part[: shard.length].view(gradient.shape).to(gradient), alpha=factor)


def _watched(liveness: Liveness) -> Callable[..., Any]:
    def call(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with liveness.waiting():
            return stock(*arguments, **keywords)

    return call


class _Comm:
    """One of FSDP's collectives, replaced by a function that gets the stock one as its first argument."""

    def __init__(self, stock: Any, function: Callable[..., Any]) -> None:
        self.allocate, self._call = stock.allocate, functools.partial(function, stock)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(*arguments, **keywords)
