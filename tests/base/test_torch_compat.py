"""A torch whose private parts have changed is refused, with their names."""

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_state
from torch.nn.parallel import DistributedDataParallel

from gradward import ConfigError
from gradward._base import torch_compat


@pytest.fixture(autouse=True)
def _checked_anew():
    torch_compat._missing.cache_clear()
    yield
    torch_compat._missing.cache_clear()


@pytest.mark.parametrize("stack", ["any", "ddp", "replicate", "fsdp", "first_fsdp"])
def test_this_torch_has_all_that_is_needed(stack):
    assert torch_compat._missing(stack) == []


@pytest.mark.parametrize(
    ("stack", "owner", "name"),
    [
        ("any", torch._C, "_current_graph_task_id"),
        ("ddp", DistributedDataParallel, "_pre_forward"),
        ("fsdp", _fsdp_state.FSDPState, "_root_post_backward_final_callback"),
        ("fsdp", _fsdp_collectives, "_get_gradient_divide_factors"),
    ],
)
def test_a_part_that_is_gone_is_named(stack, owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ConfigError, match=rf"under torch .*{name}.* Install one of those"):
        torch_compat.check_torch(stack)


def test_a_method_that_torch_no_longer_calls_is_refused(monkeypatch):
    monkeypatch.setattr(DistributedDataParallel, "forward", lambda self, *inputs: self.module(*inputs))
    with pytest.raises(ConfigError, match="_pre_forward"):
        torch_compat.check_torch("ddp")


def test_an_argument_with_another_name_is_refused(monkeypatch):
    monkeypatch.setattr(torch.autograd.graph, "_engine_run_backward", lambda outputs, *rest: None)
    with pytest.raises(ConfigError, match="t_outputs"):
        torch_compat.check_torch()
