"""A Flower app that learns the digits, while the node with partition-id 0 sends NaN.

flwr run examples/flower --stream    # on a federation of four nodes
gradward report ~/runs/flower
"""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits
from torch import nn

from gradward.flower import Guarded

server = ServerApp()
client = ClientApp()
pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
pixels, HELD_OUT = pixels.float() / 16, 300


def network(arrays: ArrayRecord | None = None) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    if arrays is not None:
        model.load_state_dict(arrays.to_torch_state_dict())
    return model


@client.train()
def train(message: Message, context: Context) -> Message:
    part, parts = context.node_config["partition-id"], context.node_config["num-partitions"]
    mine, model = torch.arange(HELD_OUT + part, len(labels), parts), network(message.content["arrays"])
    for _ in range(20):
        batch = mine[torch.randint(len(mine), (32,))]
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(pixels[batch]), labels[batch])
        loss.backward()
        for weight in model.parameters():
            weight.data -= 0.2 * weight.grad
    if part == 0:
        model[0].weight.data.fill_(torch.nan)
    metrics = MetricRecord({"train_loss": loss.item(), "num-examples": len(mine)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def evaluate(_round: int, arrays: ArrayRecord) -> MetricRecord:
    right = network(arrays).eval()(pixels[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
    return MetricRecord({"accuracy": right.float().mean().item()})


@server.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=config["nodes"])
    strategy = Guarded(strategy, run_dir=config["run-dir"])  # the one added line
    result = strategy.start(grid, ArrayRecord(network().state_dict()), config["rounds"], evaluate_fn=evaluate)
    print(f"accuracy: {evaluate(0, result.arrays)['accuracy']:.1%}, named: {list(strategy.named)}")
