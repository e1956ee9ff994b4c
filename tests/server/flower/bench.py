"""Flower's real strategies and messages, on a grid that calls each node at once."""

import itertools
import random

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity

FIRST = 2**64 - 2000  # Node ids fill 64 bits.


def record(values):
    return ArrayRecord({k: v if isinstance(v, Array) else Array(np.asarray(v)) for k, v in values.items()})


def values(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def model():
    """Far from zero, so that the weights of all nodes look alike and only their updates do not."""
    weights = {"weight": np.full((20, 10), 50, np.float32), "bias": np.zeros(10, np.float32)}
    return record(weights | {"count": np.int64(2**60 + 1), "mask": np.array([True, False])})


def reply(message, arrays, metrics=None, **more):
    metrics = {"train_loss": 1.0, "num-examples": 10} if metrics is None else metrics
    content = {"metrics": MetricRecord(metrics)} | ({} if arrays is None else {"arrays": record(arrays)})
    return Message(RecordDict(content | more), reply_to=message)


def trained(message, factor=1.0):
    """An honest node's arrays: a noisy step down, `factor` times as long."""
    seed = message.metadata.dst_node_id, message.content["config"]["server-round"]
    rng, arrays = np.random.default_rng(seed), values(message.content["arrays"])
    for name in "weight", "bias":
        arrays[name] = arrays[name] + factor * rng.normal(-0.01, 0.01, arrays[name].shape).astype(np.float32)
    return arrays | {"count": arrays["count"] + 1}


def honest(message):
    if message.metadata.message_type == "evaluate":
        return reply(message, None, {"accuracy": 0.5, "num-examples": 10})
    return reply(message, trained(message))


def scaling(factor):
    return lambda message: reply(message, trained(message, factor))


def silent(message):
    return []


class Grid:
    """`odd` maps a node's position to what it does instead: give one reply, or a list of them."""

    def __init__(self, nodes, odd=None, usual=honest):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        random.seed(0)  # Flower samples with it.
        self.nodes, self.odd, self.usual = nodes, odd or {}, usual
        self.asked, self._ids = [], itertools.count()

    def get_node_ids(self):
        return range(FIRST, FIRST + self.nodes)

    def send_and_receive(self, messages, timeout=None):
        messages, replies = list(messages), []
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(next(self._ids))
            answer = self.odd.get(message.metadata.dst_node_id - FIRST, self.usual)(message)
            replies += answer if isinstance(answer, list) else [answer]
        self.asked.append({message.metadata.dst_node_id - FIRST for message in messages})
        return replies


def told(caplog, kind):
    events = (getattr(each, "event", None) for each in caplog.records)
    return [event for event in events if event is not None and event.kind == kind]


def assert_alike(arrays, expected, tolerance=2e-5):
    assert list(arrays) == list(expected)
    for name, value in values(arrays).items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(value, expected[name].numpy(), rtol=0, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(value, expected[name].numpy(), strict=True)
