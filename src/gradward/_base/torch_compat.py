"""The uses of torch's private parts, and the check at start-up that this torch has them.

Those of FSDP are in `fsdp_compat`. ruff refuses any elsewhere. When you add one, list it in `_REQUIRED`.
"""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradward._base.errors import ConfigError

TESTED = "2.9 to 2.14"

FSDP2 = "torch.distributed.fsdp._fully_shard"
# The attributes that each stack needs, by their owner. Brackets mark a method that gradward replaces, and
# that its class must therefore still call. After a colon comes an argument that a function must have.
_REQUIRED = {
    "any": {
        "torch._C": "_current_graph_task_id",
        "torch._C._functorch": "is_functorch_wrapped_tensor",
        "torch.amp.GradScaler": "_scale _growth_tracker _per_optimizer_states",
        "torch.autograd.graph": "_engine_run_backward:t_outputs",
        "torch._C._functions.AccumulateGrad": "_sequence_nr",
        "torch.autograd.function.FunctionMeta": "_forward_cls",
        "torch.autograd.Variable._execution_engine": "queue_callback",
        "torch.nn.Module": (
            "_buffers _parameters _non_persistent_buffers_set "
            "_forward_hooks _forward_pre_hooks _backward_hooks"
        ),
        "torch.nn.modules.batchnorm": "_BatchNorm _NormBase",
        "torch.nn.modules.dropout": "_DropoutNd",
        "torch.optim.Optimizer": "_optimizer_step_pre_hooks",
        "torch.Tensor": "_post_accumulate_grad_hooks _version",
        "torch.utils._pytree": "tree_leaves",
        "torch.utils.data.dataloader._BaseDataLoaderIter": "_dataset _index_sampler _num_yielded",
    },
    "ddp": {
        "torch.distributed.Reducer": "_get_zeros_like_grad_buckets",
        "torch.nn.parallel.DistributedDataParallel": (
            "_pre_forward() _post_forward() _sync_module_buffers() _get_ddp_logging_data _join_config "
            "_has_rebuilt_buckets _divide_by_initial_world_size _delay_all_reduce_params _use_python_reducer"
        ),
    },
    "replicate": {
        "torch.distributed._composable.replicate._ReplicateState": "lazy_init has_initialized _ddp"
    },
    "pipeline": {
        "torch.distributed.pipelining.schedules.PipelineScheduleSingle": (
            "_stage _has_backward _n_microbatches"
        ),
        "torch.distributed.pipelining.schedules.PipelineScheduleMulti": "_stages",
        "torch.distributed.pipelining.PipelineStage": "perform_reduce_grad",
    },
    "first_fsdp": {
        "torch.distributed.fsdp._runtime_utils": "_post_backward_hook _post_backward_final_callback",
        "torch.distributed.fsdp._flat_param.FlatParameter": (
            "_fqns _numels_with_padding _is_padding_mask _param_extensions _params"
        ),
        "torch.distributed.fsdp._flat_param.FlatParamHandle": "_shard_param_infos _use_orig_params",
        "torch.distributed.fsdp._common_utils._FSDPState": "_handle _device_handle",
        "torch.distributed.fsdp._exec_order_utils._ExecOrderData": "next_iter",
        "torch.distributed.fsdp.FullyShardedDataParallel": "_comm_hook _sync_gradients",
    },
    "fsdp": {
        "torch.distributed.fsdp.FSDPModule": "_get_fsdp_state",
        "torch.distributed.distributed_c10d": "_resolve_process_group",
        "torch.distributed.distributed_c10d._world": "pg_map",
        "torch.distributed.tensor.DTensor": "_local_tensor",
        f"{FSDP2}._fsdp_collectives": (
            "foreach_reduce _get_gradient_divide_factors:force_sum_reduction_for_comms"
        ),
        f"{FSDP2}._fsdp_param.FSDPParam": (
            "sharded_param padded_sharded_param_size _orig_size _unsharded_param unsharded_accumulated_grad"
        ),
        f"{FSDP2}._fsdp_param_group.FSDPParamGroup": (
            "fsdp_params mesh_info device gradient_divide_factor force_sum_reduction_for_comms "
            "_reduce_scatter_process_group _reduce_scatter_comm _all_gather_comm _all_reduce_hook "
            "_all_reduce_process_group all_reduce_grads _wait_for_post_backward post_backward reduce_grads"
        ),
        f"{FSDP2}._fsdp_state.FSDPState": (
            "_is_root _state_ctx _fsdp_param_group post_backward_final_callback_queued "
            "_register_root_post_backward_final_callback() _root_post_backward_final_callback()"
        ),
    },
}


def check_torch(stacks: str = "") -> None:
    """Raises `ConfigError` if this torch lacks a private part that gradward needs, as for `ddp` or `fsdp`."""
    if missing := [name for stack in dict.fromkeys(["any", *stacks.split()]) for name in _missing(stack)]:
        raise ConfigError(
            f"gradward cannot protect a job under torch {torch.__version__}, which has changed parts that it "
            f"hooks into: {', '.join(missing)}. It is tested with torch {TESTED}. Install one of those, or "
            "upgrade gradward."
        )


@functools.cache
def _missing(stack: str) -> list[str]:
    missing = []
    for path, names in _REQUIRED[stack].items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            missing.append(path)
        else:
            used = _names_in_methods(owner) if isinstance(owner, type) else set()
            missing += [f"{path}.{name}" for name in names.split() if not _has(owner, name, used)]
    return missing


def _has(owner: object, required: str, used: set[str]) -> bool:
    name, _, argument = required.removesuffix("()").partition(":")
    if argument:
        return hasattr(owner, name) and argument in inspect.signature(getattr(owner, name)).parameters
    if required.endswith("()"):
        return hasattr(owner, name) and name in used
    return hasattr(owner, name) or name in used


def _names_in_methods(kind: type) -> set[str]:
    """These include the attributes that only instances have."""
    members = (getattr(each, "__func__", each) for base in kind.__mro__ for each in vars(base).values())
    methods = (inspect.unwrap(each) for each in members if inspect.isfunction(each))
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}


# Modules, tensors and optimizers


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` has wrapped, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def is_norm_layer(module: nn.Module) -> bool:
    """Whether it is a BatchNorm or an InstanceNorm, of any dimension."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_active_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.training and module.p != 0


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of parameters, where one can be replaced without running any hook."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The same for its buffers. Either may hold None."""
    return module._buffers


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors in any nesting of the containers that torch knows, such as a model's output."""
    return [leaf for leaf in torch.utils._pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def native_library() -> str:
    """The path of torch's extension module, through which its OpenMP runtime can be reached."""
    return torch._C.__file__


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a `DTensor`, or else the tensor itself. Unlike `to_local()`, it is no view."""
    return getattr(tensor, "_local_tensor", tensor)


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a sparse tensor, coalesced or not, or else the tensor itself."""
    return tensor._values() if tensor.is_sparse else tensor


def write_count(tensor: torch.Tensor) -> int:
    """A number that rises with every change in place."""
    return tensor._version


def is_under_functorch(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def count_gradient_hooks(parameter: torch.Tensor) -> int:
    return len(parameter._post_accumulate_grad_hooks or ())


def has_optimizer_in_backward(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def takes_step_hooks(optimizer: object) -> bool:
    """False for a subclass that never ran `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def step_pre_hooks(optimizer: object) -> list[Callable[..., Any]]:
    return list(getattr(optimizer, "_optimizer_step_pre_hooks", {}).values())


def scale_of(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """On its device, so that nobody waits. None until the scaler has scaled a loss."""
    return getattr(scaler, "_scale", None)


def steps_since_growth(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    return scaler._growth_tracker


def optimizers_of(scaler: torch.amp.GradScaler) -> set[int]:
    """The ids of those whose gradients it has unscaled in this step."""
    return set(scaler._per_optimizer_states)


# Data loaders

LOADER_ITERATOR: type = getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", type("Missing", (), {}))


def batches_yielded(iterator: Any) -> int:
    """By a `DataLoader`'s iterator, in its present epoch."""
    return getattr(iterator, "_num_yielded", 0)


def reads_with(iterator: Any) -> tuple[Any, Any]:
    """The dataset and the sampler of a `DataLoader`'s iterator."""
    return iterator._dataset, iterator._index_sampler


# Autograd


def call_after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass: queue `callback` for its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def backward_roots() -> list[Any]:
    """The nodes that the running `backward()` started from, which torch keeps only as its arguments."""
    # On a GPU the hooks run in another thread than the call.
    outputs = [*_backward_outputs(inspect.currentframe())] or [
        output for frame in sys._current_frames().values() for output in _backward_outputs(frame)
    ]
    nodes = (each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in outputs)
    return [node for node in nodes if node is not None]


def _backward_outputs(frame: FrameType | None) -> Iterator[Any]:
    while frame is not None:
        if frame.f_code.co_name == "_engine_run_backward":
            yield from frame.f_locals["t_outputs"]
        frame = frame.f_back


def node_number(node: Any) -> int:
    """How many autograd nodes this thread had made before that one."""
    return int(node._sequence_nr())


def function_behind(node_type: type) -> Any:
    """The `torch.autograd.Function` whose nodes are of that type, or None."""
    return getattr(node_type, "_forward_cls", None)


def compiled_backward_ops(function: Any) -> list[str] | None:
    """The operators in a `Function`'s backward graph, if `torch.compile` made it."""
    if (compiled := getattr(function, "_lazy_backward_info", None)) is None:
        return None
    module = getattr(compiled, "bw_module", None) or compiled.bw_module_fn()
    return [str(node.target) for node in module.graph.nodes]


# Process groups


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def ranks_in(group: Any) -> list[int]:
    """Of a process group, or of the one with that name."""
    groups: Any = dist.distributed_c10d
    named = groups._resolve_process_group(group) if isinstance(group, str) else group
    return dist.get_process_group_ranks(named)


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """The object of Gloo, NCCL or MPI that serves the device, or None."""
    try:
        return group._get_backend(device)
    except (AttributeError, RuntimeError):
        return None


def all_gather_into(parts: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup) -> Any:
    """Start the backend's own all-gather, whose public name differs between releases. Returns the work."""
    start = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return start(parts, part, group=group, async_op=True)


def timeout_of(backend: Any) -> timedelta | None:
    try:
        timeout: timedelta = backend.options._timeout
    except (AttributeError, RuntimeError):  # MPI has none.
        return None
    return timeout


def gloo_group(store: Any, rank: int, size: int, timeout: timedelta, like: Any) -> dist.ProcessGroup:
    """A group that only its members make. It uses the interfaces of the Gloo backend `like`, if given."""
    gloo: Any = dist.ProcessGroupGloo
    options: Any = timeout
    if like is not None:
        options = gloo._Options()
        options._devices, options._timeout = like.options._devices, timeout
    backend = gloo(store, rank, size, options)
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, backend)
    return group


# DDP


class MethodPatch(functools.partial[Any]):
    """Replaces one method of one object. A copy or a pickle of the object has the class's own method.

    As a `partial` it adds no Python frame, which `torch.compile` would compile anew for each method.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        (stock,) = self.args
        return functools.partial, (stock.func, *stock.args)


def patch(owner: object, name: str, function: Callable[..., Any]) -> None:
    """`function` gets the stock method as its first argument."""
    setattr(owner, name, MethodPatch(function, functools.partial(getattr(type(owner), name), owner)))


def patch_ddp(model: DistributedDataParallel, **functions: Callable[..., Any]) -> None:
    """Wrap DDP's `pre_forward`, `post_forward`, `sync_buffers` or `join_hook`, which have no public hooks."""
    methods = {
        "pre_forward": "_pre_forward",
        "post_forward": "_post_forward",
        "sync_buffers": "_sync_module_buffers",
        "join_hook": "join_hook",
    }
    for name, function in functions.items():
        patch(model, methods[name], function)


def is_replicated(module: object) -> bool:
    """Whether the `replicate()` that hides a DDP inside a module has been applied to it."""
    replicate = sys.modules.get("torch.distributed._composable.replicate")
    return replicate is not None and isinstance(module, replicate.DDP)


def ddp_inside(module: nn.Module) -> DistributedDataParallel:
    """That DDP. It is made now, if no forward pass has made it, so all ranks call this together."""
    state = sys.modules["torch.distributed._composable.replicate"].replicate.state(module)
    if not state.has_initialized:
        state.lazy_init()
    model: DistributedDataParallel = state._ddp
    return model


def is_patched(model: DistributedDataParallel) -> bool:
    return isinstance(vars(model).get("_pre_forward"), MethodPatch)


def set_comm_hook(model: DistributedDataParallel, state: object, hook: Callable[..., Any]) -> None:
    """Like `register_comm_hook`, but the model can still be copied and saved."""
    model.register_comm_hook(state, hook)
    getattr(model, "_comm_hooks", []).clear()  # Only the Python reducer reads this list.


def has_comm_hook(model: DistributedDataParallel) -> bool:
    return model.logger is not None and bool(model._get_ddp_logging_data().get("comm_hook"))


def options_that_skip_hooks(model: DistributedDataParallel) -> list[str]:
    """The options in force under which some gradients never reach a communication hook."""
    flags = "skip_all_reduce_unused_params", "_delay_all_reduce_params", "_use_python_reducer"
    return [flag.lstrip("_") for flag in flags if getattr(model, flag, None)]


def reduced_parameter_ids(model: DistributedDataParallel) -> set[int]:
    """Of the parameters that were trainable when the model was wrapped, whatever was frozen since."""
    if not hasattr(model, "reducer"):  # With every parameter's all-reduce delayed, DDP makes none.
        return {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    buckets = model.reducer._get_zeros_like_grad_buckets()
    return {id(parameter) for bucket in buckets for parameter in bucket.parameters()}


def has_rebuilt_buckets(model: DistributedDataParallel) -> bool:
    return bool(model._has_rebuilt_buckets)


def is_under_join(model: DistributedDataParallel) -> bool:
    return bool(model._join_config.enable)


def divides_by_all_ranks(model: DistributedDataParallel) -> bool:
    """Under `Join`: whether the ranks without data count in the mean."""
    return bool(getattr(model, "_divide_by_initial_world_size", True))
