"""Finds collectives in the backward pass, such as that of a differentiable all-gather.

One carries each rank's loss into every rank's gradient. Then a single bad rank spoils all of them, and no
rule has an honest majority to go by.
"""

import inspect
import re
import weakref
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from gradward._base.torch_compat import (
    backward_pass_id,
    backward_roots,
    compiled_backward_ops,
    function_behind,
    node_number,
    ranks_in,
)

_COLLECTIVE = re.compile(
    r"_?(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all)\w*|batch_isend_irecv|i?recv|_c10d_functional\w*"
)
_ONLY_IN_DISTRIBUTED = {"reduce", "gather", "scatter", "broadcast"}  # Tensors have such methods too.
# What these put into the graph gathers weights, is the guarded reduction, or stays within a replica.
_REDUCTIONS = ("torch.distributed.fsdp", "torch.nn.parallel", "deepspeed.runtime.zero", "megatron.core")
_WITHIN_A_REPLICA = ("Redistribute", "_FromTorchTensor", "_ToTorchTensor", "CompiledFunction")
_DEPTH = 5  # Calls between a backward function and its collective.
_LOOK_AGAIN = 100  # Passes after which a graph of a known size is read anew.
_FOUND: "weakref.WeakKeyDictionary[type, bool]" = weakref.WeakKeyDictionary()


class BackwardGraph:
    """Looks for a collective in each backward pass, and reads the autograd graph only when it has changed."""

    def __init__(self, module: nn.Module, replica: Collection[int] = ()) -> None:
        """Collectives among the ranks of one `replica` are its own, since the guard judges them as one."""
        self._replica = set(replica)
        self._norms = [part for part in module.modules() if isinstance(part, nn.SyncBatchNorm)]
        self._task, self._number, self._size, self._passes = -1, 0, 0, 0
        # By the nodes made for this pass and the last. Reading every graph would cost some percent of a step.
        self._known: dict[tuple[int, int], str | None] = {}

    def in_modules(self) -> str | None:
        return "SyncBatchNorm" if any(norm.training for norm in self._norms) else None

    def in_running_pass(self) -> str | None:
        """Call it from a hook. The first call in each backward pass returns a collective's name, if any."""
        task = backward_pass_id()
        if task == self._task:
            return None
        self._task, self._passes = task, self._passes + 1
        if self._passes % _LOOK_AGAIN == 0:
            self._known.clear()
        roots = backward_roots()
        number = max(map(node_number, roots), default=self._number)
        sizes = self._size, number - self._number
        self._size, self._number = sizes[1], number
        if sizes not in self._known:
            self._known[sizes] = next(_collectives(roots, self._replica), None)
        return self._known[sizes] or self.in_modules()


def _collectives(roots: list[Any], replica: set[int]) -> Iterator[str]:
    nodes, seen = list(roots), set(roots)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    for node in nodes:
        if (name := _collective_in(node)) and not (replica and _stays_within(node, name, replica)):
            yield name


def _collective_in(node: Any) -> str | None:
    if (function := function_behind(type(node))) is not None:
        if function not in _FOUND:
            _FOUND[function] = _communicates(function)
        return function.__name__.removeprefix("GeneratedBackwardFor_") if _FOUND[function] else None
    # Backward functions in C++ show only their names.
    name: str = node.name() if type(node).__name__ == "CppFunction" else ""
    return name if re.search("AllGather|ReduceScatter|AllToAll", name) else None


def _stays_within(node: Any, name: str, replica: set[int]) -> bool:
    groups = (getattr(node, key, None) for key in ("group", "group_name", "pg_name"))
    if group := next((each for each in groups if isinstance(each, str | ProcessGroup)), None):
        return replica.issuperset(ranks_in(group))
    return name in _WITHIN_A_REPLICA or "AllToAll" in name  # These do not show their group.


def _communicates(function: Any) -> bool:
    """`function` is a subclass of `torch.autograd.Function`."""
    if function.__module__.startswith(_REDUCTIONS):
        return False
    if function.__module__.startswith("torch.distributed.tensor") and function.__name__ == "Redistribute":
        return True
    if function.__name__.startswith("GeneratedBackwardFor_"):  # That of a custom operator.
        return bool(re.search("_(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all)", function.__name__))
    if (operators := compiled_backward_ops(function)) is not None:
        return any("c10d" in name for name in operators)
    return _calls_collective(function.backward, _DEPTH, set())


def _calls_collective(function: Any, depth: int, seen: set[Any]) -> bool:
    """Whether its code names a collective, or a function or another `Function` that does."""
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        function = function.forward
    if not isinstance(function, FunctionType) or not depth or function in seen:
        return False
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return False
    seen.add(function)
    if function.__module__ == "torch.distributed.distributed_c10d":
        return function.__name__ in _ONLY_IN_DISTRIBUTED or bool(_COLLECTIVE.fullmatch(function.__name__))
    names = set(_names(function.__code__))
    if any(map(_COLLECTIVE.fullmatch, names)):
        return True
    used = [function.__globals__.get(name) for name in names] + [*_enclosed(function)]
    for owner in used:  # The list grows, so that `package.module.function` is followed to its end.
        if isinstance(owner, ModuleType | type) and owner not in seen:
            seen.add(owner)
            used += [getattr(part := vars(owner).get(name), "__func__", part) for name in names]
    seen.difference_update(owner for owner in used if isinstance(owner, ModuleType | type))
    return any(_calls_collective(each, depth - 1, seen) for each in used)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable is not bound yet.
            continue
