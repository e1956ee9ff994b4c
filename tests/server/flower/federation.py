"""A Flower app that classifies images while some nodes attack. The tests and the benchmark run it."""

import functools
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from gradward._sim.datasets import load_dataset
from tests.server.flower.runtime import simulate

LOCAL_STEPS, BATCH, Z = 5, 32, 1.5


@functools.cache
def data(name):
    images = load_dataset(name)
    parts = images.train_x.flatten(1), images.train_y, images.test_x.flatten(1), images.test_y
    return [part.numpy() for part in parts]


def forward(weights, x):
    hidden = np.maximum(x @ weights[0] + weights[1], 0)
    return hidden, hidden @ weights[2] + weights[3]


def accuracy(arrays, name):
    _, _, x, y = data(name)
    return float((forward(arrays.to_numpy_ndarrays(), x)[1].argmax(1) == y).mean())


@dataclass(frozen=True)
class Outcome:
    accuracy: float
    named: dict  # Verdicts, by partition.


@dataclass(frozen=True)
class Federation:
    """The first `nan` partitions send NaN, and the next `alie` collude. All of them claim the true count."""

    nodes: int
    nan: int = 0
    alie: int = 0
    seed: int = 0
    skew: float | None = None  # Dirichlet's alpha for each label. A larger shard takes more local steps.
    images: str = "fashion-mnist"
    rate: float = 0.1
    pooled: bool = False  # Every node draws from all images, as if the shards were large.

    @functools.cached_property
    def shards(self):
        rng, y = np.random.default_rng(self.seed), data(self.images)[1]
        if self.skew is None:
            return np.array_split(rng.permutation(len(y)), self.nodes)
        shares = rng.dirichlet([self.skew] * self.nodes, 10)
        owners = np.array([rng.choice(self.nodes, p=shares[label]) for label in y])
        return [np.flatnonzero(owners == node) for node in range(self.nodes)]

    def initial(self):
        rng, width = np.random.default_rng(self.seed), data(self.images)[0].shape[1]
        first, second = (rng.normal(0, shape[0] ** -0.5, shape) for shape in ((width, 32), (32, 10)))
        parts = first, np.zeros(32), second, np.zeros(10)
        return ArrayRecord([part.astype(np.float32) for part in parts])

    def trained(self, weights, partition, number):
        (x, y, _, _), shard = data(self.images), self.shards[partition]
        rng, weights = np.random.default_rng([self.seed, partition, number]), [w.copy() for w in weights]
        for _ in range(max(round(LOCAL_STEPS * self.nodes * len(shard) / len(y)), 1)):
            batch = rng.choice(len(y) if self.pooled else shard, BATCH)
            hidden, logits = forward(weights, x[batch])
            error = np.exp(logits - logits.max(1, keepdims=True))
            error /= error.sum(1, keepdims=True)
            loss = -np.log(error[range(BATCH), y[batch]] + 1e-12).mean()
            error[range(BATCH), y[batch]] -= 1
            back = error @ weights[2].T * (hidden > 0)
            slopes = x[batch].T @ back, back.sum(0), hidden.T @ error, error.sum(0)
            for weight, slope in zip(weights, slopes, strict=True):
                weight -= self.rate / BATCH * slope
        return weights, float(loss)

    def run(self, strategy, rounds):
        app, partitions, known = ClientApp(), {}, {}

        def honest(weights, partition, number):
            if (partition, number) not in known:
                known[partition, number] = self.trained(weights, partition, number)
            return known[partition, number]

        @app.train()
        def _(message, context):
            partition = partitions[context.node_id] = context.node_config["partition-id"]
            start = message.content["arrays"].to_numpy_ndarrays()
            number = message.content["config"]["server-round"]
            weights, loss = honest(start, partition, number)
            if partition < self.nan:
                weights = [np.full_like(weight, np.nan) for weight in weights]
            elif partition < self.nan + self.alie:  # It knows what every honest node would send.
                others = [honest(start, each, number)[0] for each in range(self.nan + self.alie, self.nodes)]
                layers = map(np.stack, zip(*others, strict=True))
                weights = [layer.mean(0) + Z * layer.std(0, ddof=1) for layer in layers]
            metrics = MetricRecord({"train_loss": loss, "num-examples": len(self.shards[partition])})
            return Message(RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics}), reply_to=message)

        result = simulate(lambda grid, _: strategy.start(grid, self.initial(), rounds, 60), app, self.nodes)
        named = getattr(strategy, "named", {})
        return Outcome(
            accuracy(result.arrays, self.images), {partitions[node]: named[node] for node in named}
        )
