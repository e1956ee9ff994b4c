"""The adapter for a pipeline schedule whose stages are sharded or replicated by FSDP2."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradward._base.fsdp_compat import gradient_divisor, is_fsdp2, runs_backward, stages_of
from gradward._base.text import listed
from gradward._base.torch_compat import patch
from gradward._distributed.adapters.fsdp import FSDPAdapter
from gradward._distributed.exchange import Exchange
from gradward._distributed.mesh import Mesh
from gradward._distributed.modes.base import JobMode
from gradward._distributed.modes.sharded import ShardedMode


class PipelineAdapter(FSDPAdapter):
    """Takes one `step()` of the schedule for a backward pass, since all stages are reduced only then."""

    torch_parts = "fsdp pipeline"

    def __init__(self, schedule: Any) -> None:
        self._schedule, self._stages = schedule, stages_of(schedule)
        super().__init__(nn.ModuleDict({f"stage{each.stage_index}": each.submod for each in self._stages}))

    @staticmethod
    def accepts(model: object) -> bool:
        kinds = sys.modules.get("torch.distributed.pipelining.schedules")
        return kinds is not None and isinstance(
            model, kinds.PipelineScheduleSingle | kinds.PipelineScheduleMulti
        )

    def exchange(self) -> Exchange | None:
        """A rank whose stages are not sharded joins the others too, so that all can refuse the job."""
        assert dist.group.WORLD is not None
        return super().exchange() or Exchange(dist.group.WORLD, torch.device(self._stages[0].device))

    def mesh(self) -> Mesh | None:
        mesh, stages = super().mesh(), dist.get_process_group_ranks(self._stages[0].group or dist.group.WORLD)
        return mesh and replace(mesh, pipeline=tuple(sorted(stages)))

    def problems(self) -> Iterator[str]:
        if plain := [str(each.stage_index) for each in self._stages if not is_fsdp2(each.submod)]:
            yield f"Apply fully_shard() to the whole of every stage. Stage {listed(plain)} is not sharded."
            return
        yield from super().problems()

    def features(self) -> dict[str, str]:
        return super().features() | dict.fromkeys(("mesh", "stages"), "pipeline parallel")

    def attach(self, mode: JobMode) -> None:
        super().attach(mode)
        if isinstance(mode, ShardedMode):
            patch(self._schedule, "step", self._step)

    def _step(self, stock: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Any:
        self._mode.begin_pass()
        output = stock(*inputs, **keywords)
        self._mode.finish_pass(lambda: None, always=runs_backward(self._schedule))  # A stage may be frozen.
        return output

    def _later_divisor(self) -> float:
        return gradient_divisor(self._schedule)

    def _reach_unit(self, first: bool) -> None:
        self._mode.reducer.look_for_collectives()

    def _finish(self, stock: Callable[[], None]) -> None:
        """A backward pass outside the schedule is never judged, and so the optimizer refuses it."""
        self._wait_for_reductions(stock)
