"""Both paths under FSDP2, in a model of CUDA's streams and NCCL's rules.

Each stream has a clock: the latest collective that it is ordered after. A blocking collective advances the
current stream's, and an asynchronous one does so only in `wait()`. FSDP2 takes a reduce-scatter's input from
the memory of the stream that computes. So if that stream allocates while such an input is free, and before it
is ordered after the collective, it may overwrite what NCCL is still reading.
"""

import itertools
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter
from torch.utils._python_dispatch import TorchDispatchMode

from gradward._distributed.exchange import Exchange
from tests.distributed.native.jobs import Job
from tests.processes import run_processes


def advance(stream, clock):
    stream.clock = max(stream.clock, clock)


class Event:
    def __init__(self, *_, **__):
        self.clock = 0

    def record(self, stream=None):
        self.clock = (stream or torch.cpu.current_stream()).clock
        return self

    def synchronize(self):
        pass


class Streams(TorchDispatchMode):
    """Changes torch for good, so it is for a process of its own. `waits=False` plants the fault."""

    def __init__(self, waits):
        super().__init__()
        self.inputs, self.freed, self.hazards = 0, set(), set()
        self.compute, self.numbers = torch.cpu.current_stream(), itertools.count(1)
        stream, torch.cpu.Event = torch.cpu.Stream, Event
        stream.clock, stream.record_event = 0, lambda self: Event().record(self)
        stream.wait_event = stream.wait_stream = lambda self, other: advance(self, getattr(other, "clock", 0))
        for kind in DefaultAllGather, DefaultReduceScatter:
            kind.__call__ = self.blocking(kind.__call__, follows_input=kind is DefaultReduceScatter)

        def collect(exchange, vector, inbox, stock=Exchange.collect):
            stock(exchange, vector.clone(), inbox).wait()
            number = self.launch(vector if vector.dtype == torch.float32 else None)
            return SimpleNamespace(wait=lambda: advance(torch.cpu.current_stream(), number * waits))

        Exchange.collect = collect

    def blocking(self, stock, follows_input):
        def call(collective, output_tensor, input_tensor, **rest):
            advance(torch.cpu.current_stream(), self.launch(input_tensor if follows_input else None))
            return stock(collective, output_tensor.data, input_tensor.clone(), **rest)

        return call

    def launch(self, followed):
        number = next(self.numbers)
        if followed is not None:
            self.inputs += 1
            weakref.finalize(followed.untyped_storage(), self.freed.add, number)
        return number

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        allocates = isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable
        if allocates and torch.cpu.current_stream() is self.compute:
            self.hazards |= {number for number in self.freed if number > self.compute.clock}
        return result


@pytest.mark.parametrize(("rule", "waits"), [("auto", True), ("median", True), ("median", False)])
def test_no_input_can_be_reused_while_its_collective_runs(rule, waits):
    def work(rank):
        streams = Streams(waits)
        for reshard in True, False:
            loss = Job("fsdp", rule=rule, wrapping={"reshard_after_forward": reshard}).loss(0)
            with streams:
                loss.backward()
        return streams.inputs, bool(streams.hazards)

    assert run_processes(3, work) == [(6, not waits)] * 3
